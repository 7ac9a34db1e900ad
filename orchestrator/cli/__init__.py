"""The command line: parse, call, print. Commands import what they need, so that quick ones stay quick."""

import os
import sys
from typing import Annotated

import typer

from orchestrator import __version__
from orchestrator.cli import charts, checkpoint, controls, daemon, results, setup, status
from orchestrator.cli.output import say
from orchestrator.core.errors import OrchestratorError

app = typer.Typer(
    help="Evaluate every checkpoint of a model while it trains.",
    add_completion=False,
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


for command in (
    *(
        daemon.start,
        daemon.stop,
        status.status,
        daemon.board,
        status.query,
        status.logs,
    ),
    *(
        controls.pause,
        controls.resume,
        controls.retry,
        controls.cancel,
        controls.forget,
        controls.rename,
        controls.prune,
    ),
    *(results.leaderboard, results.errors, results.export),
    *(
        setup.init,
        setup.check,
        daemon.demo,
        checkpoint.eval_,
        checkpoint.inspect,
    ),
    *(
        charts.plot,
        charts.compare,
        charts.report,
        checkpoint.graph,
        checkpoint.tensors,
    ),
):
    app.command(command.__name__.rstrip("_"))(command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="orchestrator")
    except OrchestratorError as error:
        for line in str(error).splitlines():
            say(f"error: {line}")
        sys.exit(error.exit_status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(1)
