"""The whole of `orchestrator.toml`, and the keys of its `[orchestrator]` table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from orchestrator.config.jobs import Job
from orchestrator.config.values import AnyCase, ConfigTable, Count, PathText, PositiveDuration, Size
from orchestrator.core.paths import DEFAULT_STATE_DIR, StateDir


class Tls(ConfigTable):
    """The table `tls`: the files that secure the connection to a Dask scheduler."""

    ca_file: PathText
    cert: PathText
    key: PathText | None = None


class Mlflow(ConfigTable):
    """The table `mlflow`: where scores are exported to."""

    uri: Annotated[str, Field(min_length=1, repr=False)]
    experiment: Annotated[str, Field(min_length=1)] = "orchestrator"


class Settings(ConfigTable):
    """The table `[orchestrator]`: the daemon's own settings."""

    state_dir: PathText = DEFAULT_STATE_DIR
    database: PathText | None = None
    scan_interval: PositiveDuration = 2.0
    incomplete_timeout: PositiveDuration = 600.0
    hook_timeout: PositiveDuration = 30.0
    workers: Count = 1
    threads: Count | None = None
    nice: Annotated[int, Field(ge=0, le=19)] = 10
    pin_budget: Size | None = None
    min_free: Size | None = None
    executor: Annotated[Literal["local", "dask"], AnyCase] = "local"
    scheduler: str | None = None
    tls: Tls | None = None
    mlflow: Mlflow | None = None

    @model_validator(mode="after")
    def _dask_keys(self) -> Self:
        if (self.scheduler or self.tls) and self.executor != "dask":
            raise ValueError('`scheduler` and `tls` need executor = "dask"')
        return self


@dataclass(frozen=True)
class Config:
    """A config file that has been read and checked."""

    path: Path
    settings: Settings
    jobs: dict[str, Job]
    state: StateDir

    @property
    def base(self) -> Path:
        """Returns the config's folder, from which its relative paths start."""
        return self.path.parent
