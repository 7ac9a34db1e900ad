"""The command line: parse, call, print. Commands import what they need, so that quick ones stay quick."""

import os
import sys

import typer

from orchestrator.cli import answering, controlling, looking, reading, running, setting_up
from orchestrator.cli.output import say
from orchestrator.errors import OrchestratorError

app = typer.Typer(
    help="Evaluate every checkpoint of a model while it trains.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(running.start, running.stop, reading.status, running.board, reading.query, reading.logs),
    *(controlling.pause, controlling.resume, controlling.retry, controlling.cancel, controlling.forget),
    *(setting_up.init, setting_up.check, running.demo, looking.eval_, looking.inspect),
    *(answering.plot, answering.compare, answering.report, looking.graph, looking.tensors),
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
