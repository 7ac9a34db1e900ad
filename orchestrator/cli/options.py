"""The options that every command takes."""

from pathlib import Path
from typing import Annotated

import typer

CONFIG = Path("orchestrator.toml")
ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The config.")]
StateOverride = Annotated[
    Path | None, typer.Option("--state-dir", metavar="DIR", help="Instead of the config's state_dir.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JobName = Annotated[str | None, typer.Option("--job", metavar="NAME", help="A job of the config.")]
