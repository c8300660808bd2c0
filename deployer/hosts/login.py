"""Opens an SSH connection as the user's own ssh would: its config, known hosts, agent, keys and jump hosts."""

import base64
import contextlib
import hashlib
import logging
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paramiko

from deployer.errors import Unreachable
from deployer.hosts.local import LocalShell
from deployer.hosts.transport import Transport
from deployer.spec.inventory import Ssh

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # we report its errors in our own words

TIMEOUT = 10
_MAX_JUMPS = 5
Options = dict[str, list[str]]


@dataclass(frozen=True)
class Link:
    transport: paramiko.Transport
    host: str
    user: str
    through: "Link | None"

    def close(self) -> None:
        self.transport.close()
        if self.through:
            self.through.close()


def log_in(name: str, login: Ssh) -> Link:
    options = {"-p": login.port, "-l": login.user, "-i": login.key, "-J": login.jump}
    arguments = [str(part) for option in options.items() if option[1] for part in option]
    return _open(name, login, [*arguments, str(login.host)], 0)


def _resolve(name: str, login: Ssh, arguments: list[str]) -> Options:
    """OpenSSH reads its own config best: Include, Match and all."""
    command = ["ssh", "-G", *(["-F", str(login.config)] if login.config else []), *arguments]
    result = LocalShell().attempt(command, timeout=TIMEOUT)
    if result.code:
        raise Unreachable(f"{name}: ssh can't read its settings ({result.err.strip()}); is OpenSSH's client installed?")
    options: Options = {}
    for line in result.text.splitlines():
        key, _, value = line.partition(" ")
        options.setdefault(key, []).append(value)
    return options


def _open(name: str, login: Ssh, arguments: list[str], depth: int) -> Link:
    options = _resolve(name, login, arguments)
    host, port, user = options["hostname"][0], int(options["port"][0]), options["user"][0]
    with contextlib.ExitStack() as undo:
        through = None
        if jumps := options.get("proxyjump"):
            if depth >= _MAX_JUMPS:
                raise Unreachable(f"{name}: the jump hosts go round in a circle; check ProxyJump in your ssh config.")
            *earlier, last = jumps[0].split(",")
            hop = [*(["-J", ",".join(earlier)] if earlier else []), f"ssh://{last.removeprefix('ssh://')}"]
            through = _open(f"{name} (jump host)", login, hop, depth + 1)
            undo.callback(through.close)
        try:
            transport = Transport(_dial(options, through, host, port, user))
            undo.callback(transport.close)
            transport.banner_timeout = transport.auth_timeout = TIMEOUT
            _check_host_key(name, transport, login, options)
            _authenticate(name, transport, login, options)
        except (OSError, EOFError, paramiko.SSHException) as error:
            raise Unreachable(
                f"{name}: unreachable by SSH at {host} port {port} ({error or 'no answer'}); check that it is up."
            ) from None
        transport.set_keepalive(5)
        undo.pop_all()
    return Link(transport, host, user, through)


def _dial(options: Options, through: Link | None, host: str, port: int, user: str) -> Any:
    if through:
        return through.transport.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=TIMEOUT)
    if command := options.get("proxycommand"):
        return paramiko.ProxyCommand(command[0].replace("%h", host).replace("%p", str(port)).replace("%r", user))
    connection = socket.create_connection((host, port), TIMEOUT)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # with the keepalives, a host that vanishes ends every wait on it
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2000 * TIMEOUT)
    return connection


def _check_host_key(name: str, transport: paramiko.Transport, login: Ssh, options: Options) -> None:
    host, port = options["hostname"][0], options["port"][0]
    entry = options.get("hostkeyalias", [host if port == "22" else f"[{host}]:{port}"])[0]
    usual = f"{options['userknownhostsfile'][0]} {options['globalknownhostsfile'][0]}".split()
    files = [login.known_hosts] if login.known_hosts else [Path(path).expanduser() for path in usual]
    # ssh-keygen knows hashed names and wildcards.
    search = (LocalShell().attempt(["ssh-keygen", "-F", entry, "-f", str(file)]) for file in files if file.is_file())
    lines = [line.split() for result in search for line in result.text.splitlines() if not line.startswith("#")]
    known = {line[2]: line[1] for line in lines if len(line) > 2 and not line[0].startswith("@")}
    revoked = {line[3] for line in lines if len(line) > 3 and line[0] == "@revoked"}
    security = transport.get_security_options()
    kinds = {kind.replace("ssh-rsa", "rsa-sha2-512") for kind in known.values()}
    security.key_types = sorted(security.key_types, key=lambda kind: kind not in kinds)
    transport.start_client(timeout=TIMEOUT)
    key = transport.get_remote_server_key()
    if key.get_base64() in known.keys() - revoked:
        return
    fingerprint = "SHA256:" + base64.b64encode(hashlib.sha256(key.asbytes()).digest()).decode().rstrip("=")
    if known or revoked:
        raise Unreachable(
            f"{name}: its host key has changed, to {fingerprint}. If the host was rebuilt, run "
            f"`ssh-keygen -R '{entry}' -f {files[0]}` and add the new key; if not, someone may be in between."
        )
    raise Unreachable(
        f"{name}: unknown host key {fingerprint}. Compare it with the host's, then add it to known_hosts: log in once "
        f"with ssh, or run `ssh-keyscan -p {port} {host} >> {files[0]}`."
    )


def _keys(login: Ssh, options: Options, agent: paramiko.Agent) -> Iterator[paramiko.PKey]:
    paths = [login.key] * bool(login.key) + [Path(path).expanduser() for path in options.get("identityfile", [])]
    files = [path for path in dict.fromkeys(paths) if path and path.is_file()]
    for path in files:
        # One with a passphrase has to come from the agent.
        with contextlib.suppress(OSError, TypeError, ValueError, paramiko.SSHException, paramiko.pkey.UnknownKeyType):
            yield paramiko.PKey.from_path(path)
    public = "".join(Path(f"{path}.pub").read_text() for path in files if Path(f"{path}.pub").is_file())
    for key in sorted(agent.get_keys(), key=lambda key: key.get_base64() not in public):
        if options.get("identitiesonly") != ["yes"] or key.get_base64() in public:
            yield key


def _authenticate(name: str, transport: paramiko.Transport, login: Ssh, options: Options) -> None:
    user = options["user"][0]
    with contextlib.closing(paramiko.Agent()) as agent:
        for key in _keys(login, options, agent):
            with contextlib.suppress(paramiko.AuthenticationException):
                transport.auth_publickey(user, key)
            if transport.is_authenticated():
                return
    hint = "" if os.environ.get("SSH_AUTH_SOCK") else " (no agent is running)"
    raise Unreachable(
        f"{name}: SSH accepts none of your keys for {user}; set ssh.user and ssh.key, or ssh-add one{hint}."
    )
