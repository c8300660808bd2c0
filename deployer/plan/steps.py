"""A plan: the steps from what was seen to what is wanted."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from deployer.broker.definitions import Body, Definitions, Key
from deployer.render.layout import Layout
from deployer.render.services import Service
from deployer.secrets.passwords import Login

Impact = Literal["live", "reload", "restart", "destructive"]


@dataclass(frozen=True)
class Wanted:
    layout: Layout
    services: dict[str, Service]
    definitions: Definitions = field(repr=False)
    logins: Mapping[str, Login] = field(repr=False)
    grants: dict[str, Definitions] = field(default_factory=dict, repr=False)  # that other clusters still lack
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Step:
    action: str
    target: str
    reason: str
    impact: Impact = "live"
    consent: str | None = None  # what --allow must name
    irreversible: bool = False
    services: tuple[str, ...] = ()
    key: Key | None = None
    body: Body | None = field(default=None, repr=False, compare=False)

    def as_json(self) -> dict[str, Any]:
        shown = ("action", "target", "reason", "impact", "consent", "irreversible")
        return {name: getattr(self, name) for name in shown}


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    unmanaged: list[Key] = field(default_factory=list)  # in the broker, and not in the spec

    @property
    def changes(self) -> bool:
        return bool(self.steps or self.refusals)

    def objections(self, allow: frozenset[str]) -> list[str]:
        return self.refusals + [
            f"{step.target}: {step.reason}. To {step.action} it, add --allow {step.consent}."
            for step in self.steps
            if step.consent and step.consent not in allow
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "changes": self.changes,
            "steps": [step.as_json() for step in self.steps],
            "refusals": self.refusals,
            "notices": self.notices,
            "unmanaged": [str(key) for key in self.unmanaged],
        }
