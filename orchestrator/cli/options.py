"""The options and arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.completion import complete_evaluation, complete_job

CONFIG = Path("orchestrator.toml")
ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The config.")]
StateOverride = Annotated[
    Path | None, typer.Option("--state-dir", metavar="DIR", help="Instead of the config's state_dir.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JobName = Annotated[
    str | None, typer.Option("--job", metavar="NAME", help="A job of the config.", autocompletion=complete_job)
]
DatasetName = Annotated[str | None, typer.Option("--dataset", metavar="NAME", help="One of the job's named sets.")]
Top = Annotated[int | None, typer.Option("--top", metavar="N", min=1, help="How many of each to show.")]
EvaluationName = Annotated[
    str,
    typer.Argument(
        help="An evaluation's id, RUN@STEP, RUN@best, RUN@latest or best.", autocompletion=complete_evaluation
    ),
]
