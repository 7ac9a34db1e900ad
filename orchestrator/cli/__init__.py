"""The command line: it registers the commands, and turns their errors into messages and exit statuses.

A command parses its arguments, calls a lower layer and prints. It imports slow modules in its own body, so that the
quick commands stay quick.
"""

import os
import sys
from typing import Annotated

import typer

from orchestrator import __version__
from orchestrator.cli import charts, checkpoint, compare, controls, daemon, results, setup, shipping, status
from orchestrator.cli.output import say
from orchestrator.core.errors import OrchestratorError

app = typer.Typer(
    help="Evaluate every checkpoint of a model while it trains.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"orchestrator {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


# `--help` lists the commands in this order.
_COMMANDS = (
    daemon.start,
    daemon.stop,
    status.status,
    daemon.board,
    status.query,
    status.logs,
    controls.pause,
    controls.resume,
    controls.retry,
    controls.cancel,
    controls.forget,
    controls.rename,
    controls.prune,
    results.leaderboard,
    results.errors,
    shipping.export,
    shipping.average,
    shipping.replay,
    setup.init,
    setup.check,
    setup.schema,
    daemon.demo,
    checkpoint.eval_,
    checkpoint.inspect,
    charts.plot,
    compare.compare,
    charts.report,
    checkpoint.graph,
    checkpoint.tensors,
)
for command in _COMMANDS:
    app.command(command.__name__.rstrip("_"))(command)


def main() -> None:
    """Runs the command in `sys.argv`. An expected error is printed without a traceback, and sets the exit status."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="orchestrator")
    except OrchestratorError as error:
        for line in str(error).splitlines():
            say(f"error: {line}")
        sys.exit(error.exit_status)
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. Python's last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(1)
