"""Breaks things, and mends them even if this process dies."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from deployer.errors import Failure
from deployer.hosts.base import Shell
from deployer.hosts.records import CLUSTER_LABEL

EXPIRY = 180
# As with a pulled cable, loopback goes on working. It is interface 1, and a packet with no interface yet has 0.
EVERYTHING = ("meta iif > 1", "meta oif > 1")

# The shell that breaks also mends: when its input ends, as it does when the controller dies, or when the time is up.
_HOLD = """
trap '' HUP INT PIPE
exec 3<&0
cat <&3 >/dev/null & reader=$!
said=$({inject} 2>&1) && echo held || echo "$said" | tail -1
{{ sleep {expiry}; kill $reader; }} >/dev/null 2>&1 & timer=$!
wait $reader; kill $timer 2>/dev/null
{{ {heal}; }} >/dev/null 2>&1
"""


@dataclass(frozen=True)
class Fault:
    """Three scripts for a host's shell."""

    host: Shell
    inject: str
    heal: str
    evidence: str  # succeeds only if the fault is in effect

    def then(self, other: "Fault") -> "Fault":
        """Both, with this one the first to come and the last to go."""
        return Fault(self.host, f"{self.inject} && {other.inject}", f"{other.heal}; {self.heal}", other.evidence)

    def beside(self, other: "Fault") -> "Fault":
        """Both at the same moment."""
        both = f"{{ {{ {self.inject}; }} & {{ {other.inject}; }} && wait $!; }}"
        return replace(self.then(other), inject=both)

    def took_effect(self) -> bool:
        return self.host.attempt(["sh", "-c", self.evidence]).code == 0


@contextlib.contextmanager
def injected(faults: Sequence[Fault], expiry: int = EXPIRY) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        scripts = [_HOLD.format(inject=f"{{ {it.inject}; }}", heal=it.heal, expiry=expiry) for it in faults]
        readers = [
            stack.enter_context(it.host.spawn(["sh", "-c", script])) for it, script in zip(faults, scripts, strict=True)
        ]
        for fault, read in zip(faults, readers, strict=True):
            if (said := read().strip()) != "held":
                raise Failure(f"{fault.host.name}: the fault could not be injected: {said}")
        yield


def _signalled(host: Shell, containers: Sequence[str], verb: str, undo: str, status: str) -> Fault:
    names = shlex.join(containers)
    heal = "; ".join(f"docker {undo} {shlex.quote(name)}" for name in containers)  # one may need the one before
    evidence = f"[ \"$(docker inspect -f '{{{{.State.Status}}}}' {names} | sort -u)\" = {status} ]"
    return Fault(host, f"docker {verb} {names}", heal, evidence)


def kill(host: Shell, *containers: str) -> Fault:
    return _signalled(host, containers, "kill", "start", "exited")


def stop(host: Shell, container: str) -> Fault:
    return _signalled(host, [container], "stop -t 120", "start", "exited")


def freeze(host: Shell, container: str) -> Fault:
    return _signalled(host, [container], "pause", "unpause", "paused")


def silence(
    host: Shell, toolbox: str, cluster: str, network: str, matches: Sequence[str], vip: str | None = None
) -> Fault:
    """Drop the packets that match, without a word, in a container's or the host's `network`."""
    table = re.sub(r"\W", "_", f"mqdeploy_{cluster}")
    drops = "".join(f"{match} counter drop; " for match in matches)
    chains = "".join(
        f"chain {hook} {{ type filter hook {hook} priority -10; {drops}}}; " for hook in ("input", "output")
    )
    rules, undo = f"table ip {table} {{ {chains}}}", f"delete table ip {table}"
    if vip:  # or it would go on claiming the address
        rules += f"; table arp {table} {{ chain output {{ type filter hook output priority 0; arp saddr ip {vip} drop; }}; }}"
        undo += f"; delete table arp {table}"

    def nft(commands: str) -> str:
        labels = [f"--label={CLUSTER_LABEL}={cluster}", "--label=mqdeploy.role=tool"]
        options = ["--rm", "--pull=never", f"--network={network}", "--cap-add=NET_ADMIN", "--entrypoint=nft"]
        return shlex.join(["docker", "run", *labels, *options, toolbox, commands])

    return Fault(host, nft(rules), nft(undo), f"{nft(f'list table ip {table}')} | grep -q 'packets [1-9]'")
