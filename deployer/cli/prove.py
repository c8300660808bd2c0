"""Commands that prove something: smoke, drill."""

import click

from deployer.cli.options import ask, json_option, junit_option, load, seconds, spec_argument, writable, yes_option
from deployer.proof.drill.names import DEFAULT_SET, NEED_CONSENT, SCENARIOS


@click.command()
@spec_argument
@json_option
@junit_option
def smoke(spec: str, as_json: bool, junit: str | None) -> int:
    """Try every messaging pattern and login through the client address."""
    from deployer.cli import output

    cluster, report = load(spec), writable(junit)
    result = cluster.smoke()
    if report:
        report.write_bytes(result.as_junit())
    output.notices(f"skipped {text}" for text in result.skipped)
    if as_json:
        output.as_json(result.as_json())
    else:
        words = {True: ("pass", "green"), False: ("FAIL", "red")}
        click.echo(
            output.table(["CHECK", "RESULT", ""], [[it.name, words[it.passed], it.detail] for it in result.checks])
        )
        failed = sum(not check.passed for check in result.checks)
        output.say(f"\n{len(result.checks) - failed} checks passed, {failed} failed.", words[result.passed][1])
    return 0 if result.passed else 1


@click.command()
@spec_argument
@click.option(
    "--scenario",
    "scenarios",
    multiple=True,
    type=click.Choice(SCENARIOS),
    metavar="NAME",
    help=f"Repeat for several: {', '.join(SCENARIOS)}. By default the first {len(DEFAULT_SET)}.",
)
@click.option("--max-outage", callback=seconds, metavar="SECONDS", help="Fail if any client's gap is longer.")
@click.option("--duration", callback=seconds, default="5m", show_default=True, help="How long chaos runs.")
@click.option("--seed", type=int, help="Repeat a run of chaos; by default a random one, which is printed.")
@click.option("--allow", multiple=True, type=click.Choice(NEED_CONSENT), help="Consent to it on remote hosts.")
@click.option("--report", type=click.Path(dir_okay=False), help="Write a web page with a timeline per scenario.")
@yes_option
@json_option
@junit_option
def drill(
    spec: str,
    scenarios: tuple[str, ...],
    max_outage: float | None,
    duration: float,
    seed: int | None,
    allow: tuple[str, ...],
    report: str | None,
    yes: bool,
    as_json: bool,
    junit: str | None,
) -> int:
    """Break the cluster under load, and count what clients lost."""
    import random

    from deployer.cli import output, views

    cluster, page, xml = load(spec), writable(report), writable(junit)
    if cluster.project.inventory:
        ask(f"This interrupts every client of {cluster.name} on {', '.join(cluster.project.hosts)}. Go on?", yes)
    seed = random.randrange(1_000_000) if seed is None else seed
    output.notices([f"chaos runs with --seed {seed}"] * ("chaos" in scenarios))
    with output.progress():
        result = cluster.drill(scenarios, max_outage=max_outage, duration=duration, seed=seed, allow=allow)
    if page:
        page.write_bytes(result.as_html())
    if xml:
        xml.write_bytes(result.as_junit())
    if as_json:
        output.as_json(result.as_json())
    else:
        views.drill(result)
    return 0 if result.passed else 1


COMMANDS = (smoke, drill)
