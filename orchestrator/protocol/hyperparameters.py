"""A run's settings as its trainer wrote them, and how a `model` function gets them."""

import inspect
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from orchestrator.core import limits, secrets
from orchestrator.core.errors import EvaluationError, JobError, install_command

DEFAULT_FILES = ("trial.json", "hparams.yaml", "params.json", "config.json", ".hydra/config.yaml")
PARAMETERS = ("hyperparameters", "hp")
# What changes how a model is trained, or where it is saved, but not what its weights compute.
_OF_TRAINING = re.compile(
    r"(^|[._/-])(lr|learning.?rate|momentum|nesterov|weight.?decay|wd|betas?(_?\d)?|eps|optim\w*|sched\w*|warm.?up\w*|"
    r"decay\w*|bs|\w*epochs?|steps|patience|seed|tuner|\w*dir|\w*path|run.?(name|id)|date|timestamp)"
    r"($|[._/-])|(^|[._/-])(batch(.?size)?|clip(.?(grad\w*|norm|val\w*|range))?)$|grad\w*.clip",
    re.IGNORECASE,
)
# What says only where a model starts from or runs.
_BEFORE_THE_WEIGHTS = re.compile(r"init|weights|pretrained|device|^name$|loss|metric|regulari")


@dataclass(frozen=True)
class Hyperparameters:
    values: dict[str, Any]
    # KerasTuner's own description of them, for a trial's.
    tuner_config: dict[str, Any] | None = None

    @classmethod
    def of(cls, document: dict[str, Any]) -> "Hyperparameters":
        trial = document.get("hyperparameters")
        if isinstance(trial, dict) and "space" in trial and isinstance(trial.get("values"), dict):
            return cls(trial["values"], trial)
        return cls(document)

    def to_json(self) -> str:
        return json.dumps({"hyperparameters": self.tuner_config} if self.tuner_config else self.values)

    @classmethod
    def from_json(cls, text: str) -> "Hyperparameters":
        return cls.of(json.loads(text))

    def without_secrets(self) -> "Hyperparameters":
        return Hyperparameters.of(secrets.hide(json.loads(self.to_json())))

    @property
    def lacks_secrets(self) -> bool:
        return secrets.HIDDEN in self.to_json()

    def with_secrets_of(self, other: "Hyperparameters") -> "Hyperparameters":
        return Hyperparameters.of(secrets.fill_in(json.loads(self.to_json()), json.loads(other.to_json())))

    def shown(self) -> dict[str, Any]:
        """Nested names are joined by dots, and secrets are left out."""
        return dict(islice(_flattened(self.without_secrets().values, ""), limits.HYPERPARAMETERS))


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        elif value != secrets.HIDDEN:
            yield f"{prefix}{name}", _storable(value)


def _storable(value: Any) -> Any:
    if isinstance(value, list | dict):
        return list(map(_storable, value)) if isinstance(value, list) else dict(_flattened(value, ""))
    if isinstance(value, str):
        return value.replace(f"://{secrets.HIDDEN}@", "://")
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def differing(runs: list[dict[str, Any]]) -> list[str]:
    """A run with none at all differs in nothing."""
    runs = [run for run in runs if run]
    names = dict.fromkeys(name for run in runs for name in run)
    return [name for name in names if any(run.get(name) != runs[0].get(name) for run in runs)]


def may_change_the_model(name: str) -> bool:
    return not _OF_TRAINING.search(name)


def parameter_for_them(builder: Callable[..., Any]) -> str | None:
    try:
        parameters = inspect.signature(builder).parameters
    except (TypeError, ValueError):
        return None
    return next(
        (name for name in PARAMETERS if name in parameters and parameters[name].default is inspect.Parameter.empty),
        None,
    )


def require_same_choices(builder: Callable[..., Any], found: Hyperparameters | None) -> None:
    """A wrong size shows in the weights' shapes. A wrong choice by name, as of an activation, shows nowhere else."""
    if found is None or not inspect.isfunction(builder) or parameter_for_them(builder):
        return
    for name, parameter in inspect.signature(builder).parameters.items():
        default, trained = parameter.default, found.values.get(name)
        are_choices = isinstance(default, str) and isinstance(trained, str) and trained != secrets.HIDDEN
        matters = may_change_the_model(name) and not _BEFORE_THE_WEIGHTS.search(name)
        if are_choices and matters and default.lower() != str(trained).lower():
            raise EvaluationError(
                f"the run trained with {name} = {trained!r}, but `model` builds with {default!r}; set `model` to a "
                "function that takes `hyperparameters` and passes them on"
            )


def _for_keras_tuner(found: Hyperparameters) -> Any:
    try:
        from keras_tuner import HyperParameters
    except ImportError:
        advice = f"run `{install_command('keras-tuner')}`"
        raise JobError(f"a `model` that takes `hp` needs KerasTuner; {advice}") from None
    return HyperParameters.from_config(found.tuner_config or {"space": [], "values": found.values})


def with_hyperparameters(builder: Callable[..., Any], found: Hyperparameters | None) -> Callable[[], Any]:
    if (parameter := parameter_for_them(builder)) is None:
        return builder
    if found is None:
        raise EvaluationError(
            f"`model` takes `{parameter}`, but the run has no file of hyperparameters that can be read; "
            f"have the trainer write one of {', '.join(DEFAULT_FILES)}, or name it in `hyperparameters`"
        )
    # A copy, since builders often take entries out of it.
    copy = Hyperparameters.from_json(found.to_json())
    return partial(builder, **{parameter: _for_keras_tuner(copy) if parameter == "hp" else copy.values})
