"""The operator's way to the containers: their logs, and RabbitMQ's own tools."""

import re
from collections.abc import Callable, Sequence

from deployer.converge.boot import hide_secrets
from deployer.converge.session import Session
from deployer.errors import BadInput, Failure
from deployer.hosts.base import Result
from deployer.hosts.records import Container
from deployer.waiting import each


def find(session: Session, names: Sequence[str]) -> list[tuple[str, Container]]:
    """The containers, each with its host, that go by any of these names; with none, all."""
    balancers = {service: it.name for it in session.layout.balancers for service in (it.haproxy, it.keepalived)}
    boxes = [(host, box) for host, view in sorted(session.views.items()) for _, box in sorted(view.containers.items())]
    aliases = [
        {host, box.name, box.service, box.role, f"rabbit@{box.name}", balancers.get(box.service)} for host, box in boxes
    ]
    for name in names:
        if not any(name in known for known in aliases):
            raise BadInput(f"Nothing here is called {name}; use one of {', '.join(box.service for _, box in boxes)}.")
    return [pair for pair, known in zip(boxes, aliases, strict=True) if not names or known & set(names)]


def logs(session: Session, names: Sequence[str], tail: int, follow: bool, show: Callable[[str], None]) -> None:
    def stream(host: str, box: Container) -> list[str]:
        rest, kept = b"", list[str]()

        def sink(chunk: bytes) -> None:
            nonlocal rest
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                text = re.sub(r"\x1b\[[0-9;]*m", "", line.decode(errors="replace")).expandtabs().rstrip()
                (show if follow else kept.append)(f"{box.service} | {hide_secrets(session, text)}")

        options = [f"--tail={tail}", *["--follow"] * follow]
        session.dockers[host].attempt("logs", *options, box.name, timeout=None if follow else 60, sink=sink)
        return kept

    for lines in filter(None, each(lambda pair: stream(*pair), find(session, names), limit=64)):
        show("\n".join(lines))


def ctl(session: Session, node: str | None, arguments: Sequence[str]) -> Result:
    running = [
        (host, box) for host, box in find(session, [node] if node else []) if box.role == "rabbitmq" and box.running
    ]
    if not running:
        raise Failure(
            f"{node or 'No broker'} is {'not a running broker' if node else 'running'}; see `mqdeploy status`."
        )
    host, box = running[0]
    tool = [] if arguments and arguments[0].startswith("rabbitmq") else ["rabbitmqctl"]
    return session.dockers[host].attempt("exec", "--user=rabbitmq", box.name, *tool, *arguments, timeout=None)
