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
# These settings change how a model is trained, or where it is saved, but not what its weights compute.
_TRAINING_SETTING = re.compile(
    r"(^|[._/-])(lr|learning.?rate|momentum|nesterov|weight.?decay|wd|betas?(_?\d)?|eps|optim\w*|sched\w*|warm.?up\w*|"
    r"decay\w*|bs|\w*epochs?|steps|patience|seed|tuner|\w*dir|\w*path|run.?(name|id)|date|timestamp)"
    r"($|[._/-])|(^|[._/-])(batch(.?size)?|clip(.?(grad\w*|norm|val\w*|range))?)$|grad\w*.clip",
    re.IGNORECASE,
)
# These say only where a model starts from or runs.
_SETUP_SETTING = re.compile(r"init|weights|pretrained|device|^name$|loss|metric|regulari")


@dataclass(frozen=True)
class Hyperparameters:
    """The hyperparameters of one run."""

    values: dict[str, Any]
    # KerasTuner's own description of them, if the run is one of its trials.
    tuner_config: dict[str, Any] | None = None

    @classmethod
    def of(cls, document: dict[str, Any]) -> "Hyperparameters":
        """Takes them from a parsed file, which is either a KerasTuner trial or a plain table."""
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
        """Returns whether any value has been hidden as a secret."""
        return secrets.HIDDEN in self.to_json()

    def with_secrets_of(self, other: "Hyperparameters") -> "Hyperparameters":
        """Returns a copy whose hidden values are filled in from `other`."""
        return Hyperparameters.of(secrets.fill_in(json.loads(self.to_json()), json.loads(other.to_json())))

    def shown(self) -> dict[str, Any]:
        """Returns the values as a flat table to show. Nested names are joined by dots, and secrets are left out."""
        return dict(islice(_flattened(self.without_secrets().values, ""), limits.HYPERPARAMETERS))


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields each value that is not hidden, under a name that joins the keys above it with dots."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        elif value != secrets.HIDDEN:
            yield f"{prefix}{name}", _storable(value)


def _storable(value: Any) -> Any:
    """Returns a value as strict JSON can hold it, and without the mark of a URL's hidden user."""
    if isinstance(value, list):
        return [_storable(item) for item in value]
    if isinstance(value, dict):
        return dict(_flattened(value, ""))
    if isinstance(value, str):
        return value.replace(f"://{secrets.HIDDEN}@", "://")
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def differing_names(runs: list[dict[str, Any]]) -> list[str]:
    """Lists the hyperparameters whose values differ between runs. A run that has none at all is left out."""
    runs = [run for run in runs if run]
    names = dict.fromkeys(name for run in runs for name in run)
    return [name for name in names if any(run.get(name) != runs[0].get(name) for run in runs)]


def may_change_the_model(name: str) -> bool:
    """Returns whether a hyperparameter of this name may change what a model's weights compute."""
    return not _TRAINING_SETTING.search(name)


def hyperparameter_argument(builder: Callable[..., Any]) -> str | None:
    """Returns the name of the required parameter by which a builder takes hyperparameters, if it has one."""
    try:
        parameters = inspect.signature(builder).parameters
    except (TypeError, ValueError):
        return None
    for name in PARAMETERS:
        if name in parameters and parameters[name].default is inspect.Parameter.empty:
            return name
    return None


def require_same_choices(builder: Callable[..., Any], hyperparameters: Hyperparameters | None) -> None:
    """Raises EvaluationError if a builder's default for a choice by name is not what the run trained with.

    A wrong size shows in the weights' shapes. A wrong choice by name, as of an activation, shows nowhere else.
    """
    if hyperparameters is None or not inspect.isfunction(builder) or hyperparameter_argument(builder):
        return
    for name, parameter in inspect.signature(builder).parameters.items():
        default = parameter.default
        trained = hyperparameters.values.get(name)
        are_choices = isinstance(default, str) and isinstance(trained, str) and trained != secrets.HIDDEN
        matters = may_change_the_model(name) and not _SETUP_SETTING.search(name)
        if are_choices and matters and default.lower() != str(trained).lower():
            raise EvaluationError(
                f"the run trained with {name} = {trained!r}, but `model` builds with {default!r}; set `model` to a "
                "function that takes `hyperparameters` and passes them on"
            )


def _as_keras_tuner_object(hyperparameters: Hyperparameters) -> Any:
    try:
        from keras_tuner import HyperParameters
    except ImportError:
        advice = f"run `{install_command('keras-tuner')}`"
        raise JobError(f"a `model` that takes `hp` needs KerasTuner; {advice}") from None
    return HyperParameters.from_config(hyperparameters.tuner_config or {"space": [], "values": hyperparameters.values})


def with_hyperparameters(builder: Callable[..., Any], hyperparameters: Hyperparameters | None) -> Callable[[], Any]:
    """Returns the builder as a function of no arguments, with the hyperparameters bound if it takes them.

    Raises EvaluationError if it takes them and the run has none.
    """
    parameter = hyperparameter_argument(builder)
    if parameter is None:
        return builder
    if hyperparameters is None:
        raise EvaluationError(
            f"`model` takes `{parameter}`, but the run has no file of hyperparameters that can be read; "
            f"have the trainer write one of {', '.join(DEFAULT_FILES)}, or name it in `hyperparameters`"
        )
    # The builder gets a copy, since builders often take entries out of it.
    copy = Hyperparameters.from_json(hyperparameters.to_json())
    argument = _as_keras_tuner_object(copy) if parameter == "hp" else copy.values
    return partial(builder, **{parameter: argument})
