"""Every key of `orchestrator.toml`, with its type and default."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from orchestrator import limits
from orchestrator.config import metric_names
from orchestrator.config.units import parse_duration, parse_size
from orchestrator.errors import did_you_mean
from orchestrator.layout import DEFAULT_STATE_DIR, StateDir
from orchestrator.usercode import is_reference


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _path(text: str) -> str:
    if not text.strip():
        raise ValueError("the path is empty")
    if re.match(r"[A-Za-z]:[\\/]", text):
        raise ValueError(f"'{text}' is a Windows path; write the path that it has on this machine")
    if re.match(r"[a-z0-9]+://", text):
        raise ValueError(f"{text!r} is a URL; only local or mounted paths can be read")
    return text.replace("\\", "/")


def _reference(text: str) -> str:
    if not is_reference(text):
        raise ValueError(f'{text!r} names no function; write "file.py:name" or "package.module:name"')
    return text


def _regex(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    return text


def _hook(value: Any) -> Any:
    is_url = isinstance(value, str) and re.match(r"https?://.", value)
    if not (is_url or (isinstance(value, list) and value and all(isinstance(v, str) for v in value))):
        raise ValueError('write an argument list such as ["python", "notify.py"], or an http(s) URL')
    return value


Duration = Annotated[float, BeforeValidator(parse_duration)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
Size = Annotated[int, BeforeValidator(parse_size)]
Count = Annotated[int, Field(ge=1)]
PathText = Annotated[str, AfterValidator(_path)]
Reference = Annotated[PathText, AfterValidator(_reference)]
Hook = Annotated[str | list[str], BeforeValidator(_hook)]
OneOrMany = BeforeValidator(_as_list)
AnyCase = BeforeValidator(_lowered)
Kind = Literal["dataset", "episodes", "graph", "python", "command"]
Summary = Annotated[Literal["metrics", "images", "activations", "weights", "gradients", "graph"], AnyCase]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            raise ValueError(f"write a table with the keys {', '.join(cls.model_fields)}")
        lowered: dict[str, Any] = {}
        for key, value in table.items():
            if (name := key.strip().lower()) not in cls.model_fields:
                for home, other in (("[orchestrator]", Settings), ("a job's table", Job)):
                    if name in other.model_fields and cls in (Settings, Job):
                        raise ValueError(f"unknown key {key!r} here; it belongs in {home}")
                raise ValueError(f"unknown key {key!r}{did_you_mean(name, cls.model_fields, cutoff=0)}")
            if name in lowered:
                raise ValueError(f"the key {name!r} is given twice; remove one")
            lowered[name] = value
        return lowered


class Tls(Table):
    ca_file: PathText
    cert: PathText
    key: PathText | None = None


class Settings(Table):
    state_dir: PathText = DEFAULT_STATE_DIR
    database: PathText | None = None
    scan_interval: PositiveDuration = 2.0
    incomplete_timeout: PositiveDuration = 600.0
    hook_timeout: PositiveDuration = 30.0
    workers: Count = 1
    threads: Count | None = None
    nice: Annotated[int, Field(ge=0, le=19)] = 10
    pin_budget: Size | None = None
    executor: Annotated[Literal["local", "dask"], AnyCase] = "local"
    scheduler: str | None = None
    tls: Tls | None = None

    @model_validator(mode="after")
    def _dask_keys(self) -> Self:
        if (self.scheduler or self.tls) and self.executor != "dask":
            raise ValueError('`scheduler` and `tls` need executor = "dask"')
        return self


class Best(Table):
    metric: str
    mode: Annotated[metric_names.Mode, AnyCase] | None = None
    keep: Count = 3
    dataset: str | None = None

    @model_validator(mode="after")
    def _direction(self) -> Self:
        if not (self.mode or metric_names.natural_mode(self.metric)):
            raise ValueError(f'add mode = "max" or "min": which is better is not known for {self.metric!r}')
        return self


class EarlyStop(Table):
    patience: Count = 5
    min_delta: Annotated[float, Field(ge=0)] = 0.0


class Hooks(Table):
    result: Hook | None = None
    best: Hook | None = None
    failure: Hook | None = None
    early_stop: Hook | None = None


@dataclass(frozen=True)
class Goal:
    """`best` with its defaults filled in."""

    dataset: str
    metric: str
    mode: metric_names.Mode
    keep: int

    def merit(self, value: float) -> float:
        """Higher is better, whatever the mode."""
        return value if self.mode == "max" else -value


_LOADING = {"checkpoint_key", "imports", "trust", "weights"}
_PREDICTING = _LOADING | {"model", "inputs", "output", "signature", "feed"}
_TEXT = {"vocabulary", "end_token", "separator", "ctc", "blank"}
_READING = {"data", "label", "weight", "features", "batch_size", "max_examples", "cache"}
KIND_KEYS: dict[str, set[str]] = {
    "dataset": _PREDICTING | _READING | _TEXT | {"metrics", "logits", "predictions", "xla"},
    "episodes": _PREDICTING | {"env", "episodes", "max_steps", "actions", "policy", "lockstep"},
    "graph": _LOADING | {"model", "signature", "feed", "build", "init_ops", "eval_ops", "final_ops", "num_evals"},
    "python": _LOADING | {"entry", "params"},
    "command": {"command"},
}
_PLACEHOLDERS = ("checkpoint", "step", "run", "artifacts", "seed")
_REQUIRED = {"dataset": "data", "episodes": "env", "python": "entry", "command": "command"}


class Job(Table):
    watch: PathText
    include: Annotated[list[str], OneOrMany] = []
    exclude: Annotated[list[str], OneOrMany] = []
    kind: Annotated[Kind, AnyCase] = "dataset"
    interval: Duration = 10.0
    select: Annotated[Literal["all", "latest"], AnyCase] = "all"
    every: Count | None = None
    repeat: bool = False
    max_evaluations: Count | None = None
    step: Annotated[str, AfterValidator(_regex)] = "auto"
    timeout: PositiveDuration | None = None
    memory_limit: Size | None = None
    stall_timeout: PositiveDuration = 1800.0
    retries: Annotated[int, Field(ge=0)] = 2
    depends_on: Annotated[list[PathText], OneOrMany] = []
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    best: Best | None = None
    early_stop: EarlyStop | None = None
    on: Hooks = Hooks()
    summaries: Annotated[list[Summary], OneOrMany] = ["metrics"]
    dump: Annotated[list[Annotated[str, AfterValidator(_regex)]], OneOrMany] = []

    model: Reference | None = None
    checkpoint_key: str | None = None
    imports: Annotated[list[PathText], OneOrMany] = []
    trust: bool = False
    inputs: Annotated[list[str] | dict[str, str], OneOrMany] = []
    output: str | None = None
    signature: str = "serving_default"
    feed: dict[str, Any] = {}
    weights: Annotated[Literal["ema"], AnyCase] | None = None

    data: dict[str, PathText] = {}
    metrics: Annotated[list[Annotated[str, AfterValidator(metric_names.canonical)]], OneOrMany] = []
    batch_size: Count | None = None
    max_examples: Count | None = None
    cache: Size = 512_000_000
    label: int | str | None = None
    weight: int | str | None = None
    features: list[int | str] | dict[str, str | dict[str, Any]] | None = None
    logits: bool | None = None
    predictions: bool = False
    xla: bool | None = None
    vocabulary: PathText | None = None
    end_token: int | str | None = None
    separator: str | None = None
    ctc: bool | None = None
    blank: int = -1

    env: str | None = None
    episodes: Annotated[int, Field(ge=1, le=limits.EPISODES_PER_RESULT)] = 10
    max_steps: Count | None = None
    actions: list[Any] | None = None
    policy: Reference | None = None
    lockstep: Count = 128

    build: Reference | None = None
    init_ops: Annotated[list[str], OneOrMany] = []
    eval_ops: Annotated[list[str], OneOrMany] = []
    final_ops: dict[str, str] = {}
    num_evals: Count | None = None

    entry: Reference | None = None
    params: dict[str, Any] = {}
    command: list[str] = []

    @field_validator("data", mode="before")
    @classmethod
    def _name_single_source(cls, data: Any) -> Any:
        if not isinstance(data, str | dict) or (isinstance(data, dict) and "" in data):
            raise ValueError('write one source, or a table of named ones: { pos = "pos.npz", neg = "neg.npz" }')
        return {"default": data} if isinstance(data, str) else data

    @field_validator("watch", mode="before")
    @classmethod
    def _one_pattern(cls, watch: Any) -> Any:
        if isinstance(watch, list):
            raise ValueError('write one directory or one glob, such as "runs/*", or a job for each')
        return watch

    @field_validator("actions", mode="before")
    @classmethod
    def _actions_by_index(cls, actions: Any) -> Any:
        if not isinstance(actions, dict):
            return actions
        if set(actions) != {str(index) for index in range(len(actions))}:
            raise ValueError("give an action for each output index from 0, or write a list")
        return [actions[str(index)] for index in range(len(actions))]

    @field_validator("memory_limit", mode="before")
    @classmethod
    def _memory_has_unit(cls, limit: Any) -> Any:
        if str(limit).isdigit() and int(limit) < 1_000_000:
            raise ValueError(f'{limit} would be bytes; add a unit, as in "{limit}MB"')
        return limit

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
        for problem in (*self._kind_problems(), *self._goal_problems()):
            raise ValueError(problem)
        return self

    def _kind_problems(self) -> Iterator[str]:
        for key in sorted(self.model_fields_set - KIND_KEYS[self.kind]):
            if kinds := [kind for kind, keys in KIND_KEYS.items() if key in keys]:
                yield f'`{key}` is not a key of kind "{self.kind}"; remove it, or set kind = "{kinds[0]}"'
        if (required := _REQUIRED.get(self.kind)) and not getattr(self, required):
            yield f'kind "{self.kind}" needs the key `{required}`'
        if self.kind == "dataset" and not (self.metrics or self.predictions):
            yield 'add `metrics`, such as metrics = ["accuracy"], or predictions = true'
        if self.kind == "graph" and not self.builder:
            for key in ("final_ops", "num_evals"):
                if not getattr(self, key):
                    yield f'kind "graph" needs the key `{key}` unless it has `build`'
        names = [metric_names.stored_name(metric) for metric in self.metrics]
        if twice := [name for name in names if names.count(name) > 1]:
            yield f"`metrics` has two named {twice[0]!r}; remove or rename one"
        for word in re.findall(r"\{(\w+)\}", " ".join(self.command)):
            if word not in _PLACEHOLDERS and (hint := did_you_mean(word, _PLACEHOLDERS, cutoff=0.85)):
                yield f"`command` has {{{word}}}, which is no placeholder{hint}"
        if self.repeat and not self.interval:
            yield "`repeat` evaluates at every tick, so it needs an `interval` above 0"

    def _goal_problems(self) -> Iterator[str]:
        if self.best is None:
            if self.early_stop:
                yield '`early_stop` follows the metric of `best`; add best = { metric = "…" }'
            return
        known = self.metric_names
        if known and self.best.metric not in known:
            yield f"`best.metric` is {self.best.metric!r}, but this job records {', '.join(known)}"
        sets = list(self.data) or ["default"]
        if self.best.dataset not in sets and (self.best.dataset or len(sets) > 1):
            yield f"set `best.dataset` to one of {', '.join(sets)}"

    @property
    def builder(self) -> str | None:
        return self.build or self.model

    @property
    def metric_names(self) -> list[str]:
        """Empty where only running the job tells."""
        if self.kind == "episodes":
            return list(metric_names.EPISODES)
        return [metric_names.stored_name(metric) for metric in self.metrics] or list(self.final_ops)

    @property
    def goal(self) -> Goal | None:
        if self.best is None:
            return None
        mode = self.best.mode or metric_names.natural_mode(self.best.metric) or "max"
        dataset = self.best.dataset or next(iter(self.data), "default")
        return Goal(dataset, self.best.metric, mode, self.best.keep)

    @property
    def loads_models(self) -> bool:
        return self.kind in ("dataset", "episodes", "graph")


@dataclass(frozen=True)
class Config:
    path: Path
    settings: Settings
    jobs: dict[str, Job]
    state: StateDir

    @property
    def base(self) -> Path:
        return self.path.parent
