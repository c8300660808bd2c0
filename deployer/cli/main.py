"""The mqdeploy command. Each subcommand imports what it needs when it runs, which keeps --help quick."""

import gc
import signal
import sys

import click

from deployer.cli import deploy, look, maintain, messages, prove, specs, transfer
from deployer.errors import Failure


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="mqdeploy")
def cli() -> None:
    """Deploy highly available RabbitMQ from one file, and prove that it survives failure.

    A command's first argument is the spec, cluster.yaml by default.

    Exit codes: 0 success; 1 failed, unhealthy or refused; 2 bad usage or spec; 3 `plan --check` found changes.
    """


for module in (specs, deploy, look, prove, transfer, maintain, messages):
    for command in module.COMMANDS:
        cli.add_command(command)


def main() -> None:
    # A CI job that is cancelled gets the same cleaning up as Ctrl-C.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # Importing and loading build many objects and no garbage.
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        sys.exit(cli.main(standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        _fail("Interrupted. Run the same command again to finish.", 130)
    except Failure as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        _fail(f"{error.filename or 'mqdeploy'}: {error.strerror or error}.", 1)


def _fail(message: str, code: int) -> None:
    from deployer.cli.output import say

    say(message, "red", err=True)
    sys.exit(code)
