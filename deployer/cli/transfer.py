"""Commands that take definitions in and out: import, backup, restore."""

import click

from deployer.cli.options import DEFAULT_SPEC, command_for, json_option, load

NO_MESSAGES = "Messages are not in a backup: only definitions, secrets and the CA are."


def _spec_and_file(words: tuple[str, ...]) -> tuple[str, str | None]:
    """Whichever is YAML is the spec."""
    specs = [word for word in words if word.lower().endswith((".yaml", ".yml"))][:1] or list(words[:-1])
    others = [word for word in words if word not in specs]
    if len(specs) > 1 or len(others) > 1:
        raise click.UsageError("Give a spec and one file at most.")
    return next(iter(specs), DEFAULT_SPEC), next(iter(others), None)


@click.command("import")
@click.argument("words", nargs=-1, required=True, metavar="[SPEC] FILE_OR_URL")
@click.option("-o", "--out", "--output", help="The spec to write, in place of SPEC.")
@click.option("--name", help="The cluster's name; by default the folder's.")
@click.option("--vhost", help="Where a single vhost's export goes.")
@click.option("--user", help="For a URL: an administrator, whose password is in MQDEPLOY_IMPORT_PASSWORD.")
@click.option("--ca-file", type=click.Path(exists=True, dir_okay=False), help="For an https URL with a private CA.")
@json_option
def import_(
    words: tuple[str, ...],
    out: str | None,
    name: str | None,
    vhost: str | None,
    user: str | None,
    ca_file: str | None,
    as_json: bool,
) -> None:
    """Write a spec from a definitions.json, or from a live broker's management URL."""
    import os
    from pathlib import Path

    from deployer.cli import output
    from deployer.transfer.importing import import_spec
    from deployer.transfer.source import read_export

    spec, source = _spec_and_file(words)
    if not source:
        raise click.UsageError("Give a definitions file or a management URL.")
    password = os.environ.get("MQDEPLOY_IMPORT_PASSWORD")
    if user and not password and os.isatty(0):
        password = click.prompt(f"Password for {user}", hide_input=True, err=True)
    notes = import_spec(read_export(source, (user, password), ca_file), Path(spec := out or spec), name, vhost)
    if as_json:
        output.as_json({"spec": spec, "notes": notes})
    else:
        output.say("\n".join([*(f"- {note}" for note in notes), f"Wrote {spec}. Next: {command_for('plan', spec)}"]))


@click.command()
@click.argument("words", nargs=-1, metavar="[SPEC] [FILE]")
@click.option("-o", "--out", "--output", help="The archive to write, in place of FILE.")
@json_option
def backup(words: tuple[str, ...], out: str | None, as_json: bool) -> None:
    """Save definitions, secrets and the CA in a private archive. Messages are not in it."""
    import time

    from deployer.cli import output

    spec, file = _spec_and_file(words)
    cluster = load(spec)
    cluster.backup(file := out or file or f"{cluster.name}-{time.strftime('%Y%m%dT%H%M%S')}.tar.gz")
    if as_json:
        output.as_json({"file": file})
    else:
        output.say(f"Wrote {file}. It holds every secret, so keep it private.")
    output.notices([NO_MESSAGES])


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="[SPEC] FILE")
def restore(words: tuple[str, ...]) -> None:
    """Bring up a new or empty cluster from a backup, and compare the two."""
    from deployer.cli import output

    spec, file = _spec_and_file(words)
    if not file:
        raise click.UsageError("Give the backup's file.")
    cluster = load(spec)
    with output.progress():
        notes = cluster.restore(file)
    output.notices([*notes, NO_MESSAGES])
    output.say(f"{cluster.name} is restored, read back and compared.", "green")


COMMANDS = (import_, backup, restore)
