"""Delay and jitter between a local cluster's containers, with VDE, for kernels that lack netem. It needs root."""

import contextlib
import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import run
from deployer.waiting import until_clear

NAMESPACE = "mqdeploy-delay"


def _host_side(container):
    """The veth and the bridge at the engine's end of a container's link."""
    index = int(run("docker", "exec", container, "cat", "/sys/class/net/eth0/iflink"))
    link = next(link for link in json.loads(run("ip", "-json", "link")) if link["ifindex"] == index)
    return link["ifname"], link["master"]


@contextlib.contextmanager
def delayed(session, milliseconds, jitter):
    """A packet between two containers passes both their links, so each link gets half."""
    layout = session.layout
    names = [it.container for it in layout.brokers] + [layout.container(it.keepalived) for it in layout.balancers]
    with contextlib.ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        # The detours get a namespace of their own, where Docker's firewall doesn't see them.
        run("ip", "netns", "add", NAMESPACE)
        undo.callback(run, "ip", "netns", "delete", NAMESPACE)
        for number, container in enumerate(names):
            veth, bridge = _host_side(container)
            near, far, detour, socket = f"mqdnear{number}", f"mqdfar{number}", f"detour{number}", folder / str(number)
            for tap in (near, far):
                run("ip", "tuntap", "add", tap, "mode", "tap")
            undo.callback(run, "ip", "link", "delete", far)
            run("ip", "link", "set", far, "master", bridge, "up")
            hub = ["vde_switch", "--hub", "--tap", near, "--sock", socket]
            wire = ["wirefilter", "-v", f"{socket}:tap://{far}", "-d", f"{milliseconds / 2}+{jitter / 2}"]
            for argv, tap in ((hub, near), (wire, far)):
                run("ip", "link", "set", tap, "up")
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                process = subprocess.Popen(argv, stdin=subprocess.PIPE, **quiet)
                undo.callback(process.wait)
                undo.callback(process.kill)
                assert not until_clear(partial(_not_attached, tap, socket), 5)
            inside = f"ip -n {NAMESPACE} link"
            run("sh", "-ec", f"{inside} add {detour} up type bridge; ip link set {near} netns {NAMESPACE}")
            run("sh", "-ec", f"{inside} set {near} master {detour} up")
            run("sh", "-ec", f"ip link set {veth} netns {NAMESPACE}; {inside} set {veth} master {detour} up")
            undo.callback(
                run, "sh", "-ec", f"{inside} set {veth} netns {os.getpid()}; ip link set {veth} master {bridge} up"
            )
        yield


def _not_attached(tap, socket):
    return ["down"] * (Path(f"/sys/class/net/{tap}/carrier").read_text() != "1\n" or not (socket / "ctl").exists())
