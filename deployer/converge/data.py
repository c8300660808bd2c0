"""A broker's data folder, seen from a throwaway container."""

from deployer.converge.session import Session
from deployer.hosts.records import volume_name
from deployer.render.layout import Broker


def _in_data(session: Session, broker: Broker, script: str, mode: str) -> str | None:
    """Run a script in the data folder; None if there is no such volume."""
    docker, member = session.dockers[broker.host], session.state.members[broker.service]
    source = f"{member.data_dir}/{broker.container}"
    if not member.data_dir:
        source = volume_name(session.project.name, broker.service, "data")
        if not docker.inspect("volume", [source]):
            return None
    pins = session.state.sites[broker.host].images.values()
    image = next((pin.id for pin in pins if pin.id and docker.image(pin.id)), None)
    if not image:
        return ""
    return docker.tool(image, f"cd /data && {script}", "--network=none", f"--volume={source}:/data:{mode}").text


def is_blank(session: Session, broker: Broker) -> bool:
    """A broker makes its message stores after it has joined and before it takes a client."""
    member = session.state.members.get(broker.service)
    if not session.state.formed or not member or member.left:
        return False
    script = f"test -d mnesia/{broker.node}/msg_stores || echo blank"
    return _in_data(session, broker, script, "ro") in (None, "blank\n")


def set_aside(session: Session, broker: Broker) -> None:
    """Let a stopped broker start blank. Nothing is deleted."""
    _in_data(session, broker, '[ ! -d mnesia ] || mv mnesia "set-aside-$(date +%Y%m%dT%H%M%S)"', "rw")


def force_next_boot(session: Session, broker: Broker) -> None:
    """What `rabbitmqctl force_boot` does."""
    _in_data(session, broker, f"touch mnesia/{broker.node}/force_load", "rw")


def erase(session: Session, broker: Broker) -> None:
    _in_data(session, broker, "find . -mindepth 1 -delete", "rw")
