"""One class for each kind of job. A key that is marked `Scoring` is part of the job's version."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from orchestrator.config import metric_names
from orchestrator.config.alert_kinds import ALERT_KINDS, AlertKind
from orchestrator.config.goals import Best, EarlyStopKeys, Goal, Hooks
from orchestrator.config.metric_names import MetricEntry, Mode
from orchestrator.config.ranking import Ranking, choose_ranking_set
from orchestrator.config.values import (
    AnyCase,
    Classes,
    Column,
    ColumnName,
    ConfigTable,
    Count,
    Duration,
    Encoding,
    InnerGlob,
    InnerPath,
    Metrics,
    OneOrMany,
    PathOrUrl,
    PathText,
    PositiveDuration,
    Reference,
    Regex,
    Size,
    Summary,
    TaskKind,
    Threshold,
)
from orchestrator.core import limits
from orchestrator.core.errors import did_you_mean
from orchestrator.core.usercode import is_reference
from orchestrator.protocol.task import Label

T = TypeVar("T")
_AFFECTS_SCORES = object()
Scoring = Annotated[T, _AFFECTS_SCORES]
_PLACEHOLDERS = ("checkpoint", "step", "run", "artifacts", "seed")
_MAY_BE_BY_OUTPUT = ("class_axis", "classes", "ignore_label", "logits", "task", "threshold")


class Job(ConfigTable):
    """The keys that every kind of job has."""

    # Whether our back ends load its checkpoints. Otherwise the job's own code does.
    loads_models: ClassVar[bool] = False
    required_key: ClassVar[str | None] = None

    kind: Scoring[Annotated[str, AnyCase]]
    watch: Annotated[list[PathOrUrl], OneOrMany, Field(min_length=1)]
    subfolders: Annotated[list[InnerGlob], OneOrMany] = []
    hyperparameters: InnerPath | None = None
    setting: Annotated[list[str], OneOrMany] = []
    include: Annotated[list[str], OneOrMany] = []
    exclude: Annotated[list[str], OneOrMany] = []
    interval: Duration = 10.0
    select: Annotated[Literal["all", "latest"], AnyCase] = "all"
    every: Count | None = None
    repeat: bool = False
    max_evaluations: Count | None = None
    step: Regex = "auto"
    timeout: PositiveDuration | None = None
    memory_limit: Size | None = None
    stall_timeout: PositiveDuration = 1800.0
    retries: Annotated[int, Field(ge=0)] = 2
    depends_on: Annotated[list[PathText], OneOrMany] = []
    seed: Scoring[Annotated[int, Field(ge=0, lt=2**32)]] = 0
    # If it is left out, the checkpoint that ranks first in each run is kept. False keeps nothing.
    best: Best | Literal[False] | None = None
    early_stop: EarlyStopKeys | None = None
    on: Hooks = Hooks()
    alerts: Annotated[list[Annotated[AlertKind, AnyCase]], OneOrMany] = list(ALERT_KINDS)
    # The logs in a run are read without being named. False reads none.
    trainer_logs: Annotated[list[PathText] | Literal[False], OneOrMany] = []
    summaries: Annotated[list[Summary], OneOrMany] = ["metrics"]
    dump: Annotated[list[Regex], OneOrMany] = []

    @field_validator("memory_limit", mode="before")
    @classmethod
    def _memory_has_unit(cls, limit: Any) -> Any:
        if str(limit).isdigit() and int(limit) < 1_000_000:
            raise ValueError(f'{limit} would be bytes; add a unit, as in "{limit}MB"')
        return limit

    @field_validator("best", mode="before")
    @classmethod
    def _best_or_switch(cls, best: Any) -> Any:
        """Reads `best` as a table or as a switch. True means the same as leaving it out."""
        if best is True or best is None:
            return None
        return best if best is False else Best.model_validate(best)

    @field_validator("alerts", mode="before")
    @classmethod
    def _alerts_or_switch(cls, alerts: Any) -> Any:
        if isinstance(alerts, bool):
            return list(ALERT_KINDS) if alerts else []
        return alerts

    @field_validator("trainer_logs", mode="before")
    @classmethod
    def _logs_or_switch(cls, patterns: Any) -> Any:
        return [] if patterns is True else patterns

    @field_validator("step")
    @classmethod
    def _step_rule(cls, step: str) -> str:
        if step.lower() in ("auto", "stored", "name"):
            return step.lower()
        if re.compile(step).groups != 1:
            raise ValueError('write "auto", "stored", "name", or a regex with one group, as in \'it(\\d+)\'')
        return step

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        """Raises ValueError for the first problem that involves several keys."""
        if self.required_key and not getattr(self, self.required_key):
            raise ValueError(f'kind "{self.kind}" needs the key `{self.required_key}`')
        problems = [*self._problems(), *self._goal_problems()]
        if problems:
            raise ValueError(problems[0])
        if self.repeat and not self.interval:
            raise ValueError("`repeat` evaluates at every tick, so it needs an `interval` above 0")
        return self

    def _problems(self) -> Iterator[str]:
        """Yields a message for each problem with the keys of its own kind."""
        yield from ()

    def _goal_problems(self) -> Iterator[str]:
        """Yields a message for each problem with `best` and `early_stop`."""
        if not self.best:
            if self.early_stop:
                yield '`early_stop` follows the metric of `best`; add best = { metric = "…" }'
            return
        if not (self.best.mode or self._natural_mode(self.best.metric)):
            yield f'in `best`, add mode = "max" or "min": which is better is not known for {self.best.metric!r}'
        if not self._may_record(self.best.metric):
            yield f"`best.metric` is {self.best.metric!r}, but this job records {', '.join(self.metric_names)}"
        sets = self.dataset_names
        if self.best.dataset and self.best.dataset not in sets:
            yield f"set `best.dataset` to one of {', '.join(sets)}"

    def _natural_mode(self, metric: str) -> Mode | None:
        return metric_names.natural_mode(metric)

    def _may_record(self, metric: str) -> bool:
        """Returns whether an evaluation may store a score under this name."""
        return not self.metric_names or metric in self.metric_names

    @property
    def skips_some(self) -> bool:
        """Returns whether its keys leave some checkpoints unevaluated."""
        return self.select == "latest" or bool(self.every or self.max_evaluations)

    @property
    def alert_kinds(self) -> list[str]:
        """Lists the kinds of alert that it raises. Without the trainer's logs, nothing can disagree."""
        return [kind for kind in self.alerts if kind != "disagrees" or self.trainer_logs is not False]

    @property
    def goal(self) -> Goal | None:
        """Returns `best` with its defaults filled in, or None if it names no metric."""
        if not self.best:
            return None
        mode = self.best.mode or self._natural_mode(self.best.metric) or "max"
        dataset = self.best.dataset or choose_ranking_set(self.dataset_names)
        return Goal(dataset, self.best.metric, mode, self.best.keep)

    @property
    def ranking(self) -> Ranking | None:
        """Returns what its runs are ranked by: `best`, or else its first metric if that has a known direction."""
        if goal := self.goal:
            return Ranking(goal.dataset, goal.metric, goal.mode)
        if not self.metric_names:
            return None
        metric = self.metric_names[0]
        mode = self._natural_mode(metric)
        if not mode:
            return None
        return Ranking(choose_ranking_set(self.dataset_names), metric, mode)

    @property
    def description_keys(self) -> dict[str, Any]:
        """Returns the keys that describe its examples and change no score: `id`, `slices` and `group`."""
        return {}

    @property
    def measures(self) -> dict[str, tuple[str, str | None, str]]:
        """Maps each metric's stored name to its own name, its `average` and its output."""
        return {}

    @property
    def metric_names(self) -> list[str]:
        """Lists the names under which its scores are stored. It is empty where only running the job tells."""
        return []

    @property
    def dataset_names(self) -> list[str]:
        return ["default"]

    @property
    def builder(self) -> str | None:
        """Returns the reference to the function that builds its model, if it names one."""
        return None

    @property
    def seeds_per_evaluation(self) -> int:
        """Returns how many seeds one evaluation uses up."""
        return 1

    # The members below are what its version is made of. The order of each list is part of the hash.

    def scoring_keys(self) -> dict[str, Any]:
        """Returns the keys that affect its scores, with their values.

        Defaults are left out, so that a release which adds a key keeps every version.
        """
        names = {name for name, field in type(self).model_fields.items() if _AFFECTS_SCORES in field.metadata}
        return {"metrics": []} | self.model_dump(include=names, exclude_defaults=True)

    @property
    def code(self) -> list[str]:
        """Lists the functions and modules that it names."""
        return []

    @property
    def data_patterns(self) -> list[str]:
        """Lists the paths, globs and URLs of its data."""
        return []

    @property
    def other_files(self) -> list[str]:
        """Lists the files and folders besides code and data that its scores depend on."""
        return []

    @property
    def scripts(self) -> list[str]:
        """Lists the scripts that its command runs."""
        return []


def _references(*texts: str | None) -> list[str]:
    """Returns those of the texts that name a function."""
    return [text for text in texts if text and is_reference(text)]


def _position_as_name(output: Any) -> Any:
    """Turns an output's position into text, so that `output = 0` and `output = "0"` are the same."""
    return str(output) if type(output) is int else output


class RestoringJob(Job):
    """A job whose checkpoints are restored in a worker, by us or by its own Python."""

    checkpoint_key: Scoring[str | None] = None
    imports: Scoring[Annotated[list[PathText], OneOrMany]] = []
    trust: Scoring[bool] = False
    weights: Scoring[Annotated[Literal["ema"], AnyCase] | None] = None
    keras_backend: Annotated[Literal["torch", "jax"], AnyCase] | None = None


class ModelJob(RestoringJob):
    """A job whose model one of our back ends loads."""

    loads_models = True

    model: Scoring[Reference | None] = None
    signature: Scoring[str] = "serving_default"
    feed: Scoring[dict[str, Any]] = {}
    base_model: Scoring[PathText | None] = None

    @property
    def builder(self) -> str | None:
        return self.model

    @property
    def other_files(self) -> list[str]:
        return [self.base_model] if self.base_model else []


class PredictingJob(ModelJob):
    """A job that gives a model inputs, and takes its outputs."""

    inputs: Scoring[Annotated[list[str] | dict[str, str], OneOrMany]] = []
    output: Scoring[Annotated[str | None, BeforeValidator(_position_as_name)]] = None

    @property
    def scored_outputs(self) -> list[str]:
        """Lists the outputs as `metrics` names them. The empty name stands for `output`, or the model's only one."""
        return [""]

    @property
    def outputs_with_loss(self) -> list[str]:
        """Lists the outputs whose loss it wants. The empty name stands for the model's total loss."""
        return []

    @property
    def wants_loss(self) -> bool:
        return bool(self.outputs_with_loss)

    @property
    def wants_outputs(self) -> bool:
        """Returns whether it needs the model's outputs, and not only its total loss."""
        return True

    @property
    def wants_xla(self) -> bool:
        return False


# This stands outside the class, because from Python 3.14 on `metric_names` would there mean the property.
_CheckedMetrics = Annotated[Metrics | dict[str, Metrics], BeforeValidator(metric_names.checked)]


class DatasetJob(PredictingJob):
    """A job that scores a model's outputs on one or more sets of examples."""

    required_key = "data"

    kind: Scoring[Annotated[str, AnyCase]] = "dataset"
    data: Scoring[dict[str, PathOrUrl]] = {}
    metrics: Scoring[_CheckedMetrics] = []
    batch_size: Scoring[Count | None] = None
    max_examples: Scoring[Count | None] = None
    max_length: Scoring[Count | None] = None
    generate: Scoring[dict[str, Any]] = {}
    encoding: Scoring[Encoding | None] = None
    cache: Size = 512_000_000
    label: Scoring[Column | list[Column] | dict[str, Column | list[Column]] | None] = None
    weight: Scoring[int | str | None] = None
    features: Scoring[list[int | str] | dict[str, str | dict[str, Any]] | None] = None
    transform: Scoring[Reference | None] = None
    image_size: Scoring[Annotated[list[Count], Field(min_length=2, max_length=2)] | None] = None
    task: Scoring[TaskKind | dict[str, TaskKind] | None] = None
    logits: Scoring[bool | dict[str, bool] | None] = None
    classes: Scoring[Classes | dict[str, Classes] | None] = None
    ignore_label: Scoring[Label | dict[str, Label] | None] = None
    class_axis: Scoring[int | dict[str, int] | None] = None
    threshold: Scoring[Threshold | dict[str, Threshold] | None] = None
    predictions: Scoring[bool] = False
    xla: Scoring[bool | None] = None
    vocabulary: Scoring[PathText | None] = None
    end_token: Scoring[int | str | None] = None
    separator: Scoring[str | None] = None
    ctc: Scoring[bool | None] = None
    blank: Scoring[int] = -1
    id: ColumnName | None = None
    slices: Annotated[list[ColumnName], OneOrMany] = []
    group: ColumnName | None = None

    @field_validator("data", mode="before")
    @classmethod
    def _name_single_source(cls, data: Any) -> Any:
        """Turns a lone source into a table with the one set "default"."""
        if not isinstance(data, str | dict) or (isinstance(data, dict) and "" in data):
            raise ValueError('write one source, or a table of named ones: { pos = "pos.npz", neg = "neg.npz" }')
        return {"default": data} if isinstance(data, str) else data

    def _problems(self) -> Iterator[str]:
        if not (self.metric_entries or self.predictions):
            yield 'add `metrics`, such as metrics = ["accuracy"], or predictions = true'
        if twice := [name for name in self.metric_names if self.metric_names.count(name) > 1]:
            yield f"`metrics` has two named {twice[0]!r}; remove one, or rename it with `as`"
        if self.output is not None and isinstance(self.metrics, dict):
            yield "`metrics` is a table by output, so remove `output`"
        # The total loss covers outputs that `metrics` does not name.
        if self.outputs_with_loss == [""]:
            return
        for key in _MAY_BE_BY_OUTPUT:
            value = getattr(self, key)
            if not isinstance(value, dict):
                continue
            unknown = value.keys() - {*self.scored_outputs, self.output}
            if unknown:
                yield f"`{key}` is a table by output, but `metrics` is no table with the output {min(unknown)!r}"

    def _natural_mode(self, metric: str) -> Mode | None:
        # A built-in metric keeps its direction under the name that `as` gives it.
        renamed = {
            entry.stored_name: entry.name
            for entry in self.metric_entries
            if entry.alias and entry.name in metric_names.BUILT_IN
        }
        return metric_names.natural_mode(renamed.get(metric, metric))

    def _may_record(self, metric: str) -> bool:
        # A function may return metrics under names of its own.
        return super()._may_record(metric) or any(is_reference(entry.name) for entry in self.metric_entries)

    @property
    def metric_entries(self) -> list[MetricEntry]:
        """Lists the metrics of all its outputs, in the config's order."""
        by_output = self.metrics if isinstance(self.metrics, dict) else {"": self.metrics}
        return [MetricEntry.of(entry, output) for output, entries in by_output.items() for entry in entries]

    @property
    def metric_names(self) -> list[str]:
        return [entry.stored_name for entry in self.metric_entries]

    @property
    def measures(self) -> dict[str, tuple[str, str | None, str]]:
        return {
            entry.stored_name: (entry.name, entry.arguments.get("average"), entry.output)
            for entry in self.metric_entries
        }

    @property
    def description_keys(self) -> dict[str, Any]:
        return {"id": self.id, "slices": self.slices, "group": self.group}

    @property
    def example_columns(self) -> list[str]:
        """Lists the columns that `id`, `group` and `slices` name, each once."""
        return list(dict.fromkeys(filter(None, [self.id, self.group, *self.slices])))

    @property
    def metrics_needing_labels(self) -> list[str]:
        """Lists the metrics that cannot do without labels. A model's own loss may, as an autoencoder's does."""
        names = (entry.name for entry in self.metric_entries)
        return [name for name in names if name not in (*metric_names.UNLABELLED, "loss") and not is_reference(name)]

    @property
    def dataset_names(self) -> list[str]:
        return list(self.data)

    @property
    def scored_outputs(self) -> list[str]:
        return list(self.metrics) if isinstance(self.metrics, dict) and self.metrics else [""]

    @property
    def outputs_with_loss(self) -> list[str]:
        return [entry.output for entry in self.metric_entries if entry.name == "loss"]

    @property
    def wants_outputs(self) -> bool:
        return self.predictions or any(entry.name != "loss" or entry.output for entry in self.metric_entries)

    @property
    def may_want_answers(self) -> bool:
        """Returns whether answers are generated, if the model writes and the data has something to answer."""
        return self.predictions or any(entry.reads_answers for entry in self.metric_entries)

    @property
    def wants_more_than_answers(self) -> bool:
        """Returns whether a metric needs the model's outputs even where answers are generated."""
        return any(not entry.reads_answers and entry.name != "loss" for entry in self.metric_entries)

    @property
    def wants_xla(self) -> bool:
        return bool(self.xla)

    def for_output(self, key: str, output: str) -> Any:
        """Returns a key's value for one output, whether it is set for all outputs or as a table by output."""
        value = getattr(self, key)
        return value.get(output or self.output) if isinstance(value, dict) else value

    def scoring_keys(self) -> dict[str, Any]:
        return super().scoring_keys() | {"metrics": metric_names.in_order(self.metrics)}

    @property
    def _sources(self) -> list[str]:
        """Lists its sources of data, in the order of their sets' names."""
        return [source for _, source in sorted(self.data.items())]

    @property
    def code(self) -> list[str]:
        metrics = sorted(entry.name for entry in self.metric_entries)
        return [*_references(self.model, *metrics, *self._sources, self.transform), *self.imports]

    @property
    def data_patterns(self) -> list[str]:
        return [text for text in self._sources if not is_reference(text)]

    @property
    def other_files(self) -> list[str]:
        # `classes` is a file only where it is text.
        classes: list[Classes | None]
        if isinstance(self.classes, dict):
            classes = [self.classes[output] for output in sorted(self.classes)]
        else:
            classes = [self.classes]
        return [text for text in (self.vocabulary, *classes, self.base_model) if isinstance(text, str)]


class EpisodesJob(PredictingJob):
    """A job that lets a policy play episodes in an environment."""

    required_key = "env"

    env: Scoring[str] = ""
    episodes: Scoring[Annotated[int, Field(ge=1, le=limits.EPISODES_PER_RESULT)]] = 10
    max_steps: Scoring[Count | None] = None
    actions: Scoring[list[Any] | None] = None
    policy: Scoring[Reference | None] = None
    lockstep: Scoring[Count] = 128
    normalize: Scoring[PathText | Literal[False] | None] = None
    info: Scoring[Annotated[list[Annotated[str, Field(min_length=1, max_length=100)]], OneOrMany]] = []
    state: Scoring[dict[str, Annotated[str, BeforeValidator(_position_as_name)]]] = {}

    @field_validator("actions", mode="before")
    @classmethod
    def _actions_by_index(cls, actions: Any) -> Any:
        """Turns a table of actions by output index into a list."""
        if not isinstance(actions, dict):
            return actions
        if set(actions) != {str(index) for index in range(len(actions))}:
            raise ValueError("give an action for each output index from 0, or write a list")
        return [actions[str(index)] for index in range(len(actions))]

    def _problems(self) -> Iterator[str]:
        for name in self.info:
            if self.metric_names.count(f"{name}_mean") > 1:
                yield f"`info` has {name!r}, but {name}_mean is recorded already; remove it, or rename that entry"

    def _may_record(self, metric: str) -> bool:
        return super()._may_record(metric) or metric == metric_names.SUCCESS_RATE

    @property
    def metric_names(self) -> list[str]:
        return [*metric_names.EPISODES, *(f"{name}_mean" for name in self.info)]

    @property
    def seeds_per_evaluation(self) -> int:
        return self.episodes

    @property
    def code(self) -> list[str]:
        return [*_references(self.model, self.policy, self.env), *self.imports]

    @property
    def other_files(self) -> list[str]:
        return [text for text in (self.normalize, self.base_model) if text]


class GraphJob(ModelJob):
    """A job that runs the named ops of a TensorFlow graph."""

    build: Scoring[Reference | None] = None
    init_ops: Scoring[Annotated[list[str], OneOrMany]] = []
    eval_ops: Scoring[Annotated[list[str], OneOrMany]] = []
    final_ops: Scoring[dict[str, str]] = {}
    num_evals: Scoring[Count | None] = None

    def _problems(self) -> Iterator[str]:
        if self.builder:
            return
        for key in ("final_ops", "num_evals"):
            if not getattr(self, key):
                yield f'kind "graph" needs the key `{key}` unless it has `build`'

    @property
    def builder(self) -> str | None:
        return self.build or self.model

    @property
    def metric_names(self) -> list[str]:
        return list(self.final_ops)

    @property
    def code(self) -> list[str]:
        return [*_references(self.model, self.build), *self.imports]


class PythonJob(RestoringJob):
    """A job that calls the user's own function for each checkpoint."""

    required_key = "entry"

    entry: Scoring[Reference] = ""
    params: Scoring[dict[str, Any]] = {}

    @property
    def code(self) -> list[str]:
        return [self.entry, *self.imports]


class CommandJob(Job):
    """A job that runs the user's own program for each checkpoint."""

    required_key = "command"

    command: Scoring[list[str]] = []

    def _problems(self) -> Iterator[str]:
        for word in re.findall(r"\{(\w+)\}", " ".join(self.command)):
            if word in _PLACEHOLDERS:
                continue
            # Braces have other uses, so only a near miss counts as a mistake.
            if hint := did_you_mean(word, _PLACEHOLDERS, cutoff=0.85):
                yield f"`command` has {{{word}}}, which is no placeholder{hint}"

    @property
    def scripts(self) -> list[str]:
        # Its other arguments may be files that the command writes, so they are no part of its version.
        return [argument for position, argument in enumerate(self.command) if _is_script(argument, position)]


def _is_script(argument: str, position: int) -> bool:
    """Returns whether the argument at this position of a command is the plain path of a script."""
    is_local_program = position == 0 and argument.startswith(".")
    if not (argument.endswith((".py", ".sh")) or is_local_program):
        return False
    return "{" not in argument and not re.search(r"\s", Path(argument).name)


KINDS: dict[str, type[Job]] = {
    "dataset": DatasetJob,
    "episodes": EpisodesJob,
    "graph": GraphJob,
    "python": PythonJob,
    "command": CommandJob,
}
