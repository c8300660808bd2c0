"""How results read on a terminal."""

import click

from deployer.cli import output
from deployer.cli.output import Cell, say, table
from deployer.converge.status import Status
from deployer.plan.observed import some
from deployer.plan.steps import Plan
from deployer.proof.drill.result import DrillResult

_IMPACT_COLOURS = {"live": "green", "reload": "cyan", "restart": "yellow", "destructive": "red"}
_SIGNS = dict.fromkeys(("create", "boot", "start", "join", "fetch", "store", "replicate", "admit"), "+")
_SIGNS |= dict.fromkeys(("delete", "remove", "retire"), "-")


def plan(found: Plan) -> None:
    for step in found.steps:
        marks = [
            step.impact,
            *["irreversible"] * step.irreversible,
            *[f"needs --allow {step.consent}"] * bool(step.consent),
        ]
        line = f"{_SIGNS.get(step.action, '~')} {step.action} {step.target} [{', '.join(marks)}]: {step.reason}"
        say(line, _IMPACT_COLOURS[step.impact])
    for refusal in found.refusals:
        say(f"Refused: {refusal}", "red")
    for notice in found.notices:
        say(f"Note: {notice}", "yellow")
    if found.unmanaged:
        say(f"Not in the spec, and left alone without --prune: {some(found.unmanaged, 50)}.")
    count = len(found.steps)
    say(f"{count} step{'s' * (count != 1)}." if found.changes else "No changes.")


def summary(status: Status, credentials_command: str) -> None:
    say(f"{status.name} is healthy{'' if status.changed else '; no changes'}.", "green")
    lines = {"brokers": f"{len(status.nodes)}, RabbitMQ {status.nodes[0]['version']}"}
    if status.balancers:
        held = f", VIP {status.vip['address']} on {status.vip['holder']}" if status.vip["address"] else ""
        lines["balancers"] = f"{len(status.balancers)}{held}"
    for label, text in (lines | status.urls | {"password": credentials_command}).items():
        say(f"  {label:<11} {text}")


def status_text(status: Status) -> str:
    word, colour = ("healthy", "green") if status.healthy else ("NOT healthy", "red")
    parts = [click.style(f"{status.name} is {word}", fg=colour, bold=True)]
    if status.nodes:
        colours = {"serving": "green", "drained": "yellow"}
        rows: list[list[Cell]] = [
            [
                it["name"],
                it["host"],
                (it["state"], colours.get(it["state"], "red")),
                it["version"] or "-",
                str(it["leaders"]),
            ]
            for it in status.nodes
        ]
        parts.append(table(["BROKER", "HOST", "STATE", "VERSION", "LEADS"], rows))
    if status.balancers:
        rows = []
        for it in status.balancers:
            state = (
                ("drained", "yellow") if it["drained"] else ("running", "green") if it["running"] else ("down", "red")
            )
            vip = str(status.vip["address"]) if it["name"] == status.vip["holder"] else "-"
            rows.append([it["name"], it["host"], state, f"{len(it['backends'])}/{len(status.nodes)}", vip])
        parts.append(table(["BALANCER", "HOST", "STATE", "BROKERS", "VIP"], rows))
    if status.links:
        rows = [
            [it["name"], it["kind"], it["vhost"], (it["state"], "green" if it["running"] else "red")]
            for it in status.links
        ]
        parts.append(table(["LINK", "KIND", "VHOST", "STATE"], rows))
    if status.subscriptions:
        rows = [
            [it["name"], it["vhost"], str(it["backlog"]), (str(it["dead_letters"]), "red" * bool(it["dead_letters"]))]
            for it in status.subscriptions
        ]
        parts.append(table(["SUBSCRIPTION", "VHOST", "BACKLOG", "DEAD LETTERS"], rows))
    lines = [click.style(f"Problem: {output.harmless(text)}", fg="red") for text in status.problems]
    lines += [click.style(f"Note: {output.harmless(text)}", fg="yellow") for text in status.notices]
    return "\n\n".join(parts + ["\n".join(lines)] * bool(lines))


def drill(result: DrillResult) -> None:
    def seconds(value: float | None) -> str:
        return "never" if value is None else f"{value:.2f} s"

    colours = {"pass": "green", "fail": "red", "unknown": "yellow"}
    rows: list[list[Cell]] = []
    for outcome in result.scenarios:
        it = outcome.judgement
        times = (it.publisher_gap_s, it.consumer_gap_s, it.delivery_delay_s, it.redundancy_s)
        counts = (it.confirmed, it.lost, it.duplicated)
        rows.append([outcome.name, (it.verdict, colours[it.verdict]), *map(seconds, times), *map(str, counts)])
    heads = [
        "SCENARIO",
        "VERDICT",
        "PUBLISHER GAP",
        "CONSUMER GAP",
        "DELAY",
        "WHOLE AFTER",
        "CONFIRMED",
        "LOST",
        "DUPLICATED",
    ]
    click.echo(table(heads, rows))
    for outcome in result.scenarios:
        for reason in outcome.judgement.reasons:
            say(f"{outcome.name}: {reason}.", "red")
