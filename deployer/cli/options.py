"""Arguments that several commands share."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from deployer.plan.consents import CONSENTS

if TYPE_CHECKING:
    from pathlib import Path

    from deployer.api import Cluster

DEFAULT_SPEC = "cluster.yaml"

spec_argument = click.argument("spec", default=DEFAULT_SPEC, type=click.Path())
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON on stdout.")
junit_option = click.option("--junit", type=click.Path(dir_okay=False), help="Write a JUnit report.")
yes_option = click.option("--yes", is_flag=True, help="Don't ask.")
prune_option = click.option("--prune", is_flag=True, help="Delete what the spec doesn't mention.")
allow_option = click.option(
    "--allow",
    multiple=True,
    type=click.Choice(list(CONSENTS)),
    metavar="NAME",
    help=f"Consent to one kind of risky step: {'; '.join(f'{name} ({what})' for name, what in CONSENTS.items())}.",
)


def load(spec: str) -> "Cluster":
    from deployer import api

    return api.load(spec)


def split_spec(words: Sequence[str]) -> tuple[str, list[str]]:
    """For commands that take more arguments: the spec comes first, if it is given at all."""
    if words and (words[0].lower().endswith((".yaml", ".yml")) or os.path.isfile(words[0])):
        return words[0], list(words[1:])
    return DEFAULT_SPEC, list(words)


def writable(name: str | None) -> "Path | None":
    """Find out before the work, not after it, that its report has nowhere to go."""
    from pathlib import Path

    if name is None:
        return None
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def ask(question: str, yes: bool) -> None:
    from deployer.errors import Failure

    if not yes and not os.isatty(0):
        raise Failure(f"{question} Nobody is here to answer; add --yes.")
    if not yes and not click.confirm(question, err=True):
        raise Failure("Nothing was changed.")


def command_for(name: str, spec: str) -> str:
    import shlex

    return f"mqdeploy {name}" + (f" {shlex.quote(spec)}" if spec != DEFAULT_SPEC else "")


def seconds(context: click.Context, parameter: click.Parameter, value: str | None) -> float | None:
    if value is None:
        return None
    from deployer.spec.values import duration

    try:
        return duration(value if value[-1:].isalpha() else f"{value}s") / 1000
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
