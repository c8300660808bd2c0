"""The model of a secret in the spec."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from deployer.spec.values import AnyCase, File, Model


class Password(Model):
    """One source for a password."""

    value: str | None = Field(None, min_length=1, repr=False)
    """The password itself; `password: TEXT` is short for this."""
    env: str | None = None
    """An environment variable that holds it."""
    file: File | None = None
    """A file that holds it; a final line break is not part of it."""
    hash: str | None = Field(None, repr=False)
    """A RabbitMQ password hash."""
    hash_file: File | None = None
    """A file that holds such a hash."""
    algorithm: AnyCase[Literal["sha256", "sha512", "md5"]] = "sha256"
    """How the hash was made."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if len(self.model_fields_set - {"algorithm"}) != 1:
            raise ValueError("give exactly one of value, env, file, hash and hash_file")
        return self

    @property
    def is_hash(self) -> bool:
        return self.hash is not None or self.hash_file is not None


PasswordOrText = Annotated[
    Password,
    BeforeValidator(lambda v: {"value": v} if isinstance(v, str) else v, json_schema_input_type=str | int | Password),
]
