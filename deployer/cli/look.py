"""Commands that look at a cluster: status, credentials, logs, ctl."""

import click

from deployer.cli.options import json_option, load, spec_argument, split_spec


@click.command()
@spec_argument
@click.option("--watch", is_flag=True, help="Keep the view up to date until Ctrl-C.")
@json_option
def status(spec: str, watch: bool, as_json: bool) -> int:
    """Say whether the cluster is healthy, and if not, why."""
    import contextlib
    import time

    from deployer.cli import output, views

    cluster = load(spec)
    with contextlib.suppress(*[KeyboardInterrupt] * watch):
        while True:
            found = cluster.status()
            if as_json:
                output.as_json(found.as_json())
            else:
                if watch:
                    click.clear()
                click.echo(views.status_text(found) + f"\n\n{time.strftime('%X')}; Ctrl-C ends" * watch)
            if not watch:
                return 0 if found.healthy else 1
            time.sleep(1)
    return 0


@click.command()
@spec_argument
@click.option("--user", help="A user from the spec; by default the administrator.")
@json_option
def credentials(spec: str, user: str | None, as_json: bool) -> None:
    """Print a login and the URLs."""
    from deployer.cli import output

    found = load(spec).credentials(user).as_json()
    if as_json:
        output.as_json(found)
        return
    urls = found.pop("amqp_urls")
    for label, value in (found | {"amqp_url": " ".join(urls)}).items():
        if value:
            output.say(f"{label:<17} {value}")


@click.command()
@click.argument("words", nargs=-1, metavar="[SPEC] [NAME]...")
@click.option("--tail", default=100, show_default=True, type=click.IntRange(0), help="Lines from each container.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until Ctrl-C.")
def logs(words: tuple[str, ...], tail: int, follow: bool) -> None:
    """Print the containers' logs. NAME picks a container, node, role or host."""
    import contextlib

    from deployer.cli.output import say
    from deployer.converge import tools
    from deployer.converge.session import Session

    spec, names = split_spec(words)
    with Session(load(spec).project) as session, contextlib.suppress(*[KeyboardInterrupt] * follow):
        tools.logs(session.read().require_deployed(), names, tail, follow, say)


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--node", help="The broker to run it on; by default the first that runs.")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[SPEC] [--] ARGUMENTS...")
def ctl(node: str | None, words: tuple[str, ...]) -> int:
    """Run rabbitmqctl, or with its name first another tool such as rabbitmq-queues."""
    from deployer.converge import tools
    from deployer.converge.session import Session

    spec, arguments = split_spec(words)
    with Session(load(spec).project) as session:
        result = tools.ctl(session.read().require_deployed(), node, arguments)
    click.echo(result.out, nl=False)
    click.echo(result.err, nl=False, err=True)
    return result.code


COMMANDS = (status, credentials, logs, ctl)
