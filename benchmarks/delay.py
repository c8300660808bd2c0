"""Delay and jitter between a local cluster's containers, with VDE, for kernels that lack netem. It needs root."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.common import run
from deployer.waiting import until_clear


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
        for number, container in enumerate(names):
            veth, bridge = _host_side(container)
            near, far, detour, socket = f"mqdnear{number}", f"mqdfar{number}", f"mqdbr{number}", folder / str(number)
            run("ip", "link", "add", detour, "up", "type", "bridge")
            undo.callback(run, "ip", "link", "delete", detour)
            # Docker's firewall sees bridged packets too.
            rule = ["FORWARD", "-i", detour, "-o", detour, "-j", "ACCEPT"]
            run("iptables", "-I", *rule)
            undo.callback(run, "iptables", "-D", *rule)
            # A bridge takes the lowest address among its ports, and the containers have cached the old one.
            for tap, master in ((near, detour), (far, bridge)):
                run("ip", "tuntap", "add", tap, "mode", "tap")
                undo.callback(run, "ip", "link", "delete", tap)
                run(
                    "ip",
                    "link",
                    "set",
                    tap,
                    "address",
                    f"fe:ff:ff:ff:0{int(tap == far)}:0{number}",
                    "master",
                    master,
                    "up",
                )
            hub = ["vde_switch", "--hub", "--tap", near, "--sock", socket]
            wire = ["wirefilter", "-v", f"{socket}:tap://{far}", "-d", f"{milliseconds / 2}+{jitter / 2}"]
            for argv, tap in ((hub, near), (wire, far)):
                process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                undo.callback(process.wait)
                undo.callback(process.kill)
                carrier = Path(f"/sys/class/net/{tap}/carrier")
                assert not until_clear(
                    lambda path=carrier, ctl=socket / "ctl": ["down"] * (path.read_text() != "1\n" or not ctl.exists()),
                    5,
                )
            run("ip", "link", "set", veth, "master", detour)
            undo.callback(run, "ip", "link", "set", veth, "master", bridge)
        yield
