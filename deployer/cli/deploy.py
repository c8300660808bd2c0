"""Commands that change the cluster as a whole: plan, up, down."""

import click

from deployer.cli.options import (
    DEFAULT_SPEC,
    allow_option,
    ask,
    command_for,
    json_option,
    load,
    prune_option,
    spec_argument,
    yes_option,
)


@click.command()
@spec_argument
@click.option("--check", is_flag=True, help="Exit with 3 if anything would change.")
@prune_option
@allow_option
@json_option
def plan(spec: str, check: bool, prune: bool, allow: tuple[str, ...], as_json: bool) -> int:
    """Show what up would change."""
    from deployer.cli import output, views

    with output.progress():
        found = load(spec).plan(prune=prune, allow=allow)
    if as_json:
        output.as_json(found.as_json())
    else:
        views.plan(found)
    if check:
        return 3 if found.changes else 0
    return 1 if found.refusals else 0


@click.command()
@spec_argument
@prune_option
@allow_option
@json_option
def up(spec: str, prune: bool, allow: tuple[str, ...], as_json: bool) -> None:
    """Make the cluster match the spec, and verify it."""
    from deployer.cli import output, views

    cluster = load(spec)
    with output.progress():
        status = cluster.up(prune=prune, allow=allow)
    output.notices([*(cluster.project.notices if status.changed else ()), *status.notices])
    if as_json:
        output.as_json(status.as_json())
    else:
        views.summary(status, command_for("credentials", spec))


@click.command()
@spec_argument
@click.option("--destroy", is_flag=True, help="Also delete all messages and secrets.")
@yes_option
def down(spec: str, destroy: bool, yes: bool) -> None:
    """Stop the cluster. Its data and secrets stay, unless destroyed."""
    from deployer.cli import output

    cluster = load(spec)
    if destroy:
        ask(f"Delete {cluster.name} with all its messages and secrets?", yes)
    with output.progress():
        cluster.down(destroy=destroy)
    output.say(
        f"{cluster.name} is destroyed." if destroy else f"{cluster.name} is down; its data and secrets are kept."
    )


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[SPEC] -- COMMAND...")
def run(words: tuple[str, ...]) -> int:
    """Run a command against the cluster, with AMQP_URL set, and return its exit code.

    A cluster that this brings up is removed afterwards, whatever happens. One that was there before never is.
    """
    from deployer.cli.running import run_against

    before, command = (words[: words.index("--")], words[words.index("--") + 1 :]) if "--" in words[:2] else ((), words)
    if not command:
        raise click.UsageError("Give a command after --.")
    return run_against(load(before[0] if before else DEFAULT_SPEC), list(command))


COMMANDS = (plan, up, down, run)
