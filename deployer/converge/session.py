"""One command's connection to a cluster: its hosts, its state and its brokers."""

import contextlib
import getpass
import os
import socket
import ssl
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import Self

from deployer.broker.amqp import Target
from deployer.broker.management import Http, Management
from deployer.errors import Failure, Unreachable
from deployer.hosts.base import Address, Files, Host, Result
from deployer.hosts.docker import Docker
from deployer.hosts.local import LocalHost
from deployer.plan.observed import HostView
from deployer.render.layout import STATS_PORT, Balancer, Broker, Layout
from deployer.secrets import tls
from deployer.secrets.state import FOLDER, Site, State, newest_state
from deployer.spec.inventory import Ssh
from deployer.spec.model import DEPLOYER_USER
from deployer.spec.project import Project
from deployer.waiting import each, together

AUDIT = f"{FOLDER}/audit.log"


class Session:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.hosts: dict[str, Host] = {}
        self.dockers: dict[str, Docker] = {}
        self.views: dict[str, HostView] = {}
        self.state = State()
        self.deployed = False
        self._audit = b""
        self._clients: dict[tuple[Address, bool], Management] = {}
        for name in project.hosts:
            self._add_host(name, project.inventory.login(name) if project.inventory else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.drop_connections()
        each(lambda host: host.close(), self.hosts.values())

    def drop_connections(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()

    def _add_host(self, name: str, login: Ssh | None) -> None:
        if login:
            from deployer.hosts.ssh import SshHost  # paramiko is slow to import

            self.hosts[name] = SshHost(name, self.project.name, login)
        else:
            self.hosts[name] = LocalHost(self.project.name)
        self.dockers[name] = Docker(self.hosts[name], self.project.name)

    # The state

    def read(self) -> Self:
        """Look at every host. One that can't be reached is noted, never taken for an empty one."""
        self._read(list(self.hosts))
        stored = newest_state(view.files for view in self.views.values())
        self.state, self.deployed = stored or State(), stored is not None
        inventory = self.project.inventory
        if inventory and (former := [name for name in self.state.sites if name not in self.hosts]):
            for name in former:
                site = self.state.sites[name]
                as_before = inventory.ssh.model_copy(update={"host": site.ssh_host, "port": site.ssh_port})
                self._add_host(name, inventory.login(name) if name in inventory.hosts else as_before)
            self._read(former)
        return self

    def _read(self, names: list[str]) -> None:
        def look(name: str) -> HostView:
            try:
                return HostView(None, *together(self.dockers[name].containers, self.hosts[name].read_files))
            except Unreachable as error:
                if not self.project.inventory:
                    raise
                return HostView(str(error))

        self.views |= zip(names, each(look, names), strict=True)

    def require_deployed(self) -> Self:
        if not self.deployed:
            errors = [view.error for view in self.views.values() if view.error]
            raise Failure("\n".join(errors) or f"{self.project.name} is not deployed; run `mqdeploy up`.")
        return self

    def require_all_hosts(self) -> None:
        if errors := [error for name in self.project.hosts if (error := self.views[name].error)]:
            raise Failure("\n".join([*errors, "Nothing is changed while a host of the cluster can't be seen."]))

    @property
    def reachable(self) -> list[str]:
        return [name for name, view in self.views.items() if not view.error]

    def look_at_containers(self, *hosts: str) -> None:
        def look(name: str) -> None:
            self.views[name].containers = self.dockers[name].containers()

        each(look, set(hosts or self.reachable))

    def write(self, host: str, files: Files) -> None:
        self.hosts[host].write_files(files)
        self.views[host].files |= files

    def save(self, also: dict[str, Files] | None = None) -> None:
        """Store the state on every host, with `also` by host in the same trip."""
        self.state.revision += 1
        files = self.state.as_file() | {AUDIT: self._audit}
        hosts = [name for name in self.reachable if name in self.project.hosts or name in (also or {})]
        each(lambda name: self.write(name, {**files, **(also or {}).get(name, {})}), hosts)
        self.deployed = True

    # Working together

    def record(self) -> None:
        """Put this run into the audit log, before its first change. A local engine has no team to tell."""
        if self.project.inventory and self.deployed:
            due = [name for name in self.project.hosts if self.views[name].files.get(AUDIT) != self._audit]
            each(lambda name: self.write(name, {AUDIT: self._audit}), due)

    @cached_property
    def _who(self) -> str:
        try:
            user = getpass.getuser()
        except (KeyError, OSError):  # a container's user may have no name
            user = str(os.getuid())
        return f"{user}@{socket.gethostname()}"

    @contextlib.contextmanager
    def locked(self, command: str) -> Iterator[Self]:
        """Lock the hosts, then read them. All take them in one order, so that of two runs one wins."""
        stamp = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        holder = f"{self._who} (`mqdeploy {command}`, pid {os.getpid()}, since {stamp})"

        def connect(host: Host) -> bool:
            try:
                host.connect()
            except Unreachable:
                return False  # reading notes it
            return True

        def lock(host: Host) -> None:
            locks.enter_context(host.lock(holder))

        with contextlib.ExitStack() as locks:
            hosts = list(self.hosts.values())
            hosts = [host for host, up in zip(hosts, each(connect, hosts), strict=True) if up]
            each(lock, hosts[:1])
            each(lock, hosts[1:])
            self.read()
            log = max(
                (view.files.get(AUDIT, b"") for view in self.views.values()), key=lambda log: log.splitlines()[-1:]
            )
            self._audit = b"".join([*log.splitlines(keepends=True)[-199:], f"{stamp} {self._who} {command}\n".encode()])
            yield self

    # The brokers and balancers

    @property
    def layout(self) -> Layout:
        for name in self.project.hosts:
            self.state.sites.setdefault(name, Site())
        return Layout(self.project, self.state)

    def broker(self, service: str) -> Broker:
        layout = self.layout
        return next(broker for broker in layout.brokers + layout.leaving if broker.service == service)

    def api(self, broker: Broker) -> Management:
        """As the container was made, which may not be what the spec says by now."""
        container = self.views[broker.host].containers.get(broker.service)
        if not container or not container.running:
            raise Unreachable(f"{broker.node} is not running.")
        scheme, port = container.labels["mqdeploy.management"].split(":")
        address = self.hosts[broker.host].reach(broker.address, int(port), container.published.get(int(port)))
        key = (address, scheme == "https")
        if key not in self._clients:
            login = (DEPLOYER_USER, self.state.deployer_password)
            self._clients[key] = Management(broker.node, address, login, _unverified() if key[1] else None)
        return self._clients[key]

    def stats(self, balancer: Balancer) -> Http:
        owner = self.views[balancer.host].containers.get(balancer.keepalived or balancer.haproxy)
        address = self.hosts[balancer.host].reach(
            balancer.address, STATS_PORT, owner.published.get(STATS_PORT) if owner else None
        )
        secure = _unverified() if self.project.spec.tls else None
        return Http(balancer.haproxy, address, ("stats", self.state.stats_password), secure)

    def ctl(self, broker: Broker, *argv: str, stdin: bytes = b"", timeout: float = 120) -> Result:
        """Run one of RabbitMQ's tools. As root, it could leave files that the broker can't read."""
        command = ["exec", "--interactive", "--user=rabbitmq", broker.container, *argv]
        return self.dockers[broker.host](*command, stdin=stdin, timeout=timeout)

    # The client address

    def entrance(self, protocol: str, index: int = 0, via: str | None = None) -> Address:
        """Where this process connects to come in as a client does."""
        layout = self.layout
        port = next(port for port in layout.client_ports if port.name == protocol)
        address = layout.entrances[index]
        owner = next((name for name in self.reachable if self.state.sites[name].address == address), None)
        host = self.hosts[via or owner or self.reachable[0]]
        return host.reach(address, port.front, self.state.ports.get(protocol))

    @cached_property
    def client_tls(self) -> ssl.SSLContext | None:
        if not (settings := self.project.spec.tls):
            return None
        context = ssl.create_default_context(cadata=tls.trusted_by_clients(settings, self.state))
        if settings.client_certificates != "none" and tls.CLIENT in self.state.certificates:
            with tempfile.NamedTemporaryFile() as file:  # ssl reads keys from files alone
                file.write(tls.bundle(self.state.certificates[tls.CLIENT]))
                file.flush()
                context.load_cert_chain(file.name)
        return context

    def client_name(self, index: int = 0) -> str:
        """What clients call the cluster, and so what its certificate must be valid for."""
        settings = self.project.spec.tls
        if settings and settings.cert and settings.names:
            return settings.names[0]
        return "127.0.0.1" if self.layout.local else self.layout.entrances[index]

    def amqp(self, vhost: str = "/", index: int = 0, via: str | None = None) -> Target:
        address, password = self.entrance("amqp", index, via), self.state.deployer_password
        return Target(address, DEPLOYER_USER, password, vhost, self.client_tls, self.client_name(index))


def _unverified() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
