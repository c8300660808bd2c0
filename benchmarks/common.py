"""What the benchmarks share."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from deployer import api
from deployer.converge.session import Session

NAME = f"bench-{os.getpid()}"  # it is destroyed afterwards, so it must be nobody else's
MQDEPLOY = str(Path(sys.executable).with_name("mqdeploy"))


def run(*argv, stdin=None, check=True):
    done = subprocess.run(list(map(str, argv)), input=stdin, capture_output=True, text=True, timeout=900, check=False)
    if check and done.returncode:
        raise RuntimeError(f"{argv}: {done.stdout}{done.stderr}")
    return done.stdout.strip()


def timed(work, *args):
    started = time.monotonic()
    work(*args)
    return time.monotonic() - started


def median_of(times, work, *args):
    return statistics.median(timed(work, *args) for _ in range(times))


def report(what, ours, baseline, target, unit="s"):
    """One line of results. `target` is such as ">=1.5" for baseline over ours, or "<=2" for ours over baseline."""
    ratio = baseline / ours if target.startswith(">") else ours / baseline
    met = ratio >= float(target[2:]) if target.startswith(">") else ratio <= float(target[2:])
    print(
        f"{what:<52} {ours:8.3f} {unit} against {baseline:8.3f} {unit}  {ratio:6.2f}x  ({target}: {'met' if met else 'MISSED'})",
        flush=True,
    )


@contextlib.contextmanager
def spec_file(**spec):
    """A spec, whose cluster is destroyed afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cluster.yaml")
        path.write_text(yaml.safe_dump({"name": NAME} | spec))
        try:
            yield path
        finally:
            api.load(path).down(destroy=True)


def rewrite(path, **changes):
    path.write_text(yaml.dump(yaml.load(path.read_text(), yaml.CSafeLoader) | changes, Dumper=yaml.CSafeDumper))


@contextlib.contextmanager
def deployed(**spec):
    with spec_file(**spec) as path:
        cluster = api.load(path)
        cluster.up()
        with Session(cluster.project) as session:
            yield cluster, session.read()
