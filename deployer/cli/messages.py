"""Commands that look at messages: trace, dead-letters."""

import click

from deployer.cli.options import json_option, load, seconds, spec_argument, split_spec


@click.command()
@spec_argument
@click.option("--vhost", help="By default the spec's only one, or /.")
@click.option("--duration", callback=seconds, default="10m", show_default=True, help="When to stop without Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
def trace(spec: str, vhost: str | None, duration: float, as_json: bool) -> None:
    """Follow messages live. Tracing slows the brokers, and is always switched off again."""
    import contextlib
    import json

    from deployer.cli.output import say
    from deployer.converge.session import Session
    from deployer.proof.trace import trace as follow

    project = load(spec).project
    vhost = vhost or (next(iter(project.spec.vhosts)) if len(project.spec.vhosts) == 1 else "/")
    with (
        Session(project) as session,
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(follow(session.read().require_deployed(), vhost, duration)) as events,
    ):
        next(events)
        say(f"Tracing {vhost}; Ctrl-C ends.", err=True)
        for it in events:
            route = f"{it['exchange'] or '(default)'} [{it['key']}] -> {', '.join(it['queues']) or '(no queue)'}"
            say(
                json.dumps(it)
                if as_json
                else f"{it['event']} {route} by {it['user']}, {it['bytes']} bytes: {it['body']!r}"
            )


@click.command("dead-letters")
@click.argument("words", nargs=-1, metavar="[SPEC] [TOPIC] [SUBSCRIPTION]")
@click.option("--redrive", is_flag=True, help="Send them back to their subscription.")
@click.option("--limit", type=click.IntRange(1), help="Per subscription; by default 100 are listed, and all redriven.")
@json_option
def dead_letters(words: tuple[str, ...], redrive: bool, limit: int | None, as_json: bool) -> None:
    """List the topics' dead letters, or redrive them."""
    from deployer.cli import output
    from deployer.converge import subscriptions
    from deployer.converge.session import Session

    spec, names = split_spec(words)
    with Session(load(spec).project) as session:
        session.read().require_deployed()
        letters = list(subscriptions.dead_letters(session, names, limit or (None if redrive else 100), redrive))
    if as_json:
        output.as_json({"redriven" if redrive else "dead_letters": letters})
    elif redrive or not letters:
        output.say(f"{len(letters)} dead letters{' redriven' * redrive}.")
    else:
        rows = [
            [it["subscription"], it["id"] or "-", it["key"] or "-", str(it["bytes"]), it["body"][:60]] for it in letters
        ]
        click.echo(output.table(["SUBSCRIPTION", "ID", "KEY", "BYTES", "BODY"], rows))


COMMANDS = (trace, dead_letters)
