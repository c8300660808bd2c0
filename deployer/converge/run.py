"""What a step has to work with."""

from dataclasses import dataclass

from deployer.converge.session import Session
from deployer.plan.observed import Seen
from deployer.plan.steps import Wanted


@dataclass(frozen=True)
class Run:
    session: Session
    wanted: Wanted
    seen: Seen
    allow: frozenset[str]
