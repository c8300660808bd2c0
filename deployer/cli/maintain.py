"""Commands for maintenance: drain, revive, rotate, migrate."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from deployer.cli.options import ask, json_option, load, spec_argument, split_spec, yes_option

if TYPE_CHECKING:
    from deployer.converge.session import Session

_SECRETS = ("passwords", "certificates", "ca", "old-ca", "cookie")


@contextlib.contextmanager
def _locked(spec: str, command: str) -> Iterator["Session"]:
    from deployer.cli import output
    from deployer.converge.session import Session

    with output.progress(), Session(load(spec).project) as session, session.locked(command):
        yield session.require_deployed()


@click.command()
@click.argument("words", nargs=-1, metavar="[SPEC] NAME...")
def drain(words: tuple[str, ...]) -> None:
    """Take a broker, a balancer or a whole host out of service, until revived."""
    from deployer.cli.output import say
    from deployer.converge import maintenance

    spec, names = split_spec(words)
    if not names:
        raise click.UsageError("Name a broker, a balancer or a host; `mqdeploy status` lists them.")
    with _locked(spec, f"drain {' '.join(names)}") as session:
        maintenance.drain(session, names)
    say(f"Drained {', '.join(names)}, which may now be stopped or rebooted.", "green")


@click.command()
@click.argument("words", nargs=-1, metavar="[SPEC] [NAME]...")
def revive(words: tuple[str, ...]) -> None:
    """Put what was drained back into service; with no name, all of it."""
    from deployer.cli.output import say
    from deployer.converge import maintenance

    spec, names = split_spec(words)
    with _locked(spec, " ".join(["revive", *names])) as session:
        maintenance.revive(session, names)
    say(f"Revived {', '.join(names) or 'all'}.", "green")


@click.command()
@click.argument("words", nargs=-1, metavar=f"[SPEC] {'|'.join(_SECRETS)}")
@click.option("--user", "users", multiple=True, help="For passwords: only this user's.")
@click.option("--allow", type=click.Choice(["full-stop"]), help="For the cookie: consent to the stop, as --yes does.")
@yes_option
def rotate(words: tuple[str, ...], users: tuple[str, ...], allow: str | None, yes: bool) -> None:
    """Replace generated secrets, then run up.

    Only the cookie costs an outage. `ca` keeps the old CA trusted, and `old-ca` ends that.
    """
    from deployer.cli.output import say
    from deployer.converge import maintenance

    spec, rest = split_spec(words)
    if len(rest) != 1 or (what := rest[0]) not in _SECRETS:
        raise click.UsageError(f"Say what to rotate: {', '.join(_SECRETS)}.")
    if what == "cookie":
        ask(
            "A new cookie takes a full stop, for as long as a broker takes to restart. Data is kept. Go on?",
            yes or bool(allow),
        )
    with _locked(spec, f"rotate {what}") as session:
        if what == "passwords":
            maintenance.rotate_passwords(session, users)
        else:
            {
                "certificates": maintenance.rotate_certificates,
                "ca": maintenance.rotate_authority,
                "old-ca": maintenance.retire_old_authority,
                "cookie": maintenance.rotate_cookie,
            }[what](session)
    advice = {
        "passwords": " Open connections stay; `mqdeploy credentials` prints the new ones.",
        "ca": " Clients that trust the old CA still work. Give them the new ca_file, then run `mqdeploy rotate old-ca`.",
    }
    say(f"Rotated: {what}.{advice.get(what, '')}", "green")


@click.command()
@spec_argument
@click.option("--vhost", help="Only this vhost's queues.")
@click.option("--dry-run", is_flag=True, help="Only say what would happen.")
@yes_option
@json_option
def migrate(spec: str, vhost: str | None, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Turn mirrored and classic queues into quorum queues of the same names."""
    import os

    from deployer.cli import output
    from deployer.converge import migrate as migration
    from deployer.converge.observe import live_apis, read_definitions
    from deployer.converge.session import Session
    from deployer.plan.migration import WHAT_CLIENTS_NOTICE, plan_migration

    project = load(spec).project
    with Session(project) as session:
        found = plan_migration(project.spec, read_definitions(live_apis(session.read().require_deployed())[0]), vhost)
        due = bool(found.queues or session.state.migration)
    lines = [f"convert {key}" for key in found.queues] + [
        f"can't convert {key}: {why}" for key, why in found.left.items()
    ]
    output.say("\n".join([*lines, *WHAT_CLIENTS_NOTICE * due]) or "No classic queues.", err=as_json)
    converted = []
    if due and not dry_run:
        ask("Go on?", yes or not os.isatty(0))
        with _locked(spec, "migrate") as session:
            converted = migration.migrate(session, found.queues)
        output.notices(["Set replication.mode to quorum before the next `mqdeploy up`."] * project.spec.mirrored)
    if as_json:
        output.as_json(
            {"converted": list(map(str, converted)), "left": {str(key): why for key, why in found.left.items()}}
        )
    elif converted:
        output.say(f"{len(converted)} converted.", "green")


COMMANDS = (drain, revive, rotate, migrate)
