"""Finds the users' passwords, and hashes them as RabbitMQ does."""

import base64
import hashlib
import os
from dataclasses import dataclass, field

from deployer.errors import BadInput
from deployer.secrets.state import State, token
from deployer.spec.document import read_text
from deployer.spec.model import DEPLOYER_USER, Spec
from deployer.spec.password import Password
from deployer.spec.topology import User

ALGORITHM_PREFIX = "rabbit_password_hashing_"


@dataclass(frozen=True)
class Login:
    password: str | None = field(default=None, repr=False)
    hash: str = field(default="", repr=False)
    algorithm: str = "sha256"

    def accepted_by(self, stored: str, algorithm: str) -> bool:
        """Whether a hash in the broker lets this login in, whatever its salt."""
        if self.password is None:
            return stored == self.hash and (not stored or algorithm == self.algorithm)
        try:
            return stored == hashed(self.password, base64.b64decode(stored)[:4], algorithm)
        except ValueError:
            return False


def hashed(password: str, salt: bytes, algorithm: str = "sha256") -> str:
    return base64.b64encode(salt + hashlib.new(algorithm, salt + password.encode()).digest()).decode()


def secret_text(source: Password, key: str) -> str:
    if path := source.file or source.hash_file:
        text = read_text(path).rstrip("\r\n")
        if not text or "\n" in text:
            raise BadInput(f"{path}: {key} needs one line with the password alone; correct the file.")
        return text
    if source.env and not os.environ.get(source.env):
        raise BadInput(f"{key}: the environment variable {source.env} is not set; export it.")
    return os.environ[source.env] if source.env else source.value or source.hash or ""


def generated_users(spec: Spec) -> list[str]:
    users = {spec.administrator: User()} | spec.users
    return [name for name, user in users.items() if not user.password and not user.passwordless]


def generate_missing(spec: Spec, state: State) -> None:
    for name in generated_users(spec):
        if name not in state.passwords:
            state.passwords[name] = token()


def login_of(spec: Spec, state: State, name: str) -> Login:
    user = spec.users.get(name, User())
    if user.passwordless:
        return Login()
    if user.password:
        text = secret_text(user.password, f"users.{name}.password")
        if user.password.is_hash:
            return Login(None, text, user.password.algorithm)
    else:
        text = state.deployer_password if name == DEPLOYER_USER else state.passwords[name]
    # A fixed salt per user keeps the rendered files the same from run to run.
    return Login(text, hashed(text, hashlib.sha256(f"{state.id}{name}".encode()).digest()[:4]))


def all_logins(spec: Spec, state: State) -> dict[str, Login]:
    logins, errors = {}, []
    for name in dict.fromkeys((DEPLOYER_USER, spec.administrator, *spec.users)):
        try:
            logins[name] = login_of(spec, state, name)
        except BadInput as error:
            errors.append(str(error))
    if errors:
        raise BadInput("\n".join(errors))
    return logins
