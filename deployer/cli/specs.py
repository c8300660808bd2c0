"""Commands that need no cluster: init, validate, schema, render, images."""

import click

from deployer.cli.options import command_for, json_option, spec_argument


@click.command()
@spec_argument
@click.option("--name", help="The cluster's name; by default the folder's.")
def init(spec: str, name: str | None) -> None:
    """Start a spec."""
    from pathlib import Path

    from deployer.cli.output import say
    from deployer.spec.starter import write_starter

    write_starter(Path(spec), name)
    say(f"Wrote {spec}. Next: {command_for('up', spec)}")


@click.command()
@spec_argument
@json_option
def validate(spec: str, as_json: bool) -> None:
    """Check a spec offline, and say what it tolerates.

    It reads no password or certificate, so it can run where those are absent. `plan` checks them.
    """
    from pathlib import Path

    from deployer.cli import output
    from deployer.errors import BadInput
    from deployer.spec.load import load_project

    try:
        project = load_project(Path(spec))
    except BadInput as error:
        if as_json:
            output.as_json({"valid": False, "errors": str(error).splitlines()})
        raise
    brokers, hosts = project.broker_failures_tolerated, project.host_failures_tolerated
    if as_json:
        facts = {"name": project.name, "brokers": project.nodes, "balancers": len(project.balancer_hosts)}
        tolerates = {"broker_failures": brokers, "host_failures": hosts}
        output.as_json({"valid": True, "errors": []} | facts | {"tolerates": tolerates, "notices": project.notices})
        return

    def count(number: int, noun: str) -> str:
        return f"{number} {noun}{'s' * (number != 1)}"

    output.say(
        f"{spec} is valid: {count(project.nodes, 'broker')} of RabbitMQ {project.spec.rabbitmq.version}, "
        f"{count(len(project.balancer_hosts), 'balancer')}, {count(project.replicas, 'replica')} of each queue.",
        "green",
    )
    output.say(f"It tolerates {count(brokers, 'broker failure')} and {count(hosts, 'host failure')}.")
    for notice in project.notices:
        output.say(f"Note: {notice}", "yellow")


@click.command()
@click.option("--inventory", is_flag=True, help="The native inventory's, not the spec's.")
@json_option
def schema(inventory: bool, as_json: bool) -> None:
    """Print the spec's JSON Schema, for editors."""
    from deployer.cli import output
    from deployer.spec.schema import json_schema

    output.as_json(json_schema(inventory))


@click.command()
@spec_argument
@click.option("-o", "--out", "--output", default="rendered", show_default=True, type=click.Path(file_okay=False))
@click.option("--live", is_flag=True, help="Ask the hosts, and use the running cluster's secrets.")
@json_option
def render(spec: str, out: str, live: bool, as_json: bool) -> None:
    """Write the files, ready for plain Compose. They hold secrets."""
    from pathlib import Path

    from deployer.cli import output
    from deployer.converge.export import render_to
    from deployer.spec.load import load_project

    paths = [str(path) for path in render_to(load_project(Path(spec)), Path(out), live=live)]
    if as_json:
        output.as_json({"files": paths})
    else:
        output.say("\n".join(paths))


@click.group()
def images() -> None:
    """Make images without a container registry."""


@images.command()
@click.option("--rabbitmq", "versions", multiple=True, metavar="VERSION", help="3.13, 4.0, 4.1 or 4.2 (the default).")
@json_option
def build(versions: tuple[str, ...], as_json: bool) -> None:
    """Build RabbitMQ, HAProxy and Keepalived from distribution packages."""
    from deployer.cli import output
    from deployer.images.build import build_all

    with output.progress():
        built = build_all(versions)
    if as_json:
        output.as_json({"images": built})
    else:
        output.say("\n".join(built))


COMMANDS = (init, validate, schema, render, images)
