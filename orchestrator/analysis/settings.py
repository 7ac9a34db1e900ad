"""Groups a job's runs into settings. The runs of a setting differ only in their seed."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.core.errors import did_you_mean, short_list
from orchestrator.core.formatting import natural_order
from orchestrator.protocol.hyperparameters import differing_names

# These four match a hyperparameter's name once `_words` has spelt it out.
_SEED_KEY = re.compile(r"(^| )(seed|random state|seed everything)$")
_RUN_KEY = re.compile(
    r"(^| )(out|output|log|logs|logging|save|saving|ckpt|checkpoints?|tensorboard|tb|work|working|results?|runs?|exp"
    r"|experiment|default root|artifacts?) ?(dir|directory|path|folder|file)$"
    r"|(^| )(run|job|trial|task|wandb|mlflow|slurm) id$|(^| )(run|job|trial|wandb) name$"
    r"|(^| )(tensorboard log|timestamp|start time|started at|created at|uuid)$"
    r"|(^| )(pid|host|hostname|port|dist url|master addr)$"
    r"|^(id|name|date|time|gpus?|gpu id|device)$"
)
# Such a hyperparameter may name a whole experiment, or just the run's folder.
_TITLE_KEY = re.compile(r"(^| )((exp|experiment)( name| id)?|run|tag|title)$")
# These say what a run starts from, or what it learns.
_INPUT_KEY = re.compile(r"\b(init|initial|pretrained|load|base|teacher|source)\b|(?<!array )task id$")
# The parts of a text that give a seed, each with the separator before it. The short form counts only without the long.
_SEED_PARTS = (
    re.compile(r"[_\-/,. ]?(?:seed|random_state)[=_\-:]?(\d+)", re.IGNORECASE),
    re.compile(r"(?:^|[_\-/,])s(\d+)(?=$|[_\-/,])"),
    # CleanRL puts the seed before the time.
    re.compile(r"__(\d+)(?=__\d{10}$)"),
)
# A time of day after a date, or the seconds since 1970.
_MOMENT = re.compile(r"[_\-/]*(?<!\d)(20\d\d-?\d\d-?\d\d[_\-T]?\d\d([\-:]?\d\d){1,2}|1\d{9})(?!\d)")
_MOST_VALUES_IN_A_NAME = 3


@dataclass(frozen=True)
class Setting:
    """The runs that were trained alike, under a name that no other setting of the job has."""

    name: str
    runs: list[str]


@dataclass
class Grouping:
    """A job's settings, with a sentence for each doubt that kept runs apart."""

    settings: list[Setting]
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Run:
    """What a run's name and hyperparameters say of how it was trained."""

    name: str
    # Its name without the part that gives a seed.
    stem: str
    # Its hyperparameters, less its seeds and those that only name it.
    values: dict[str, Any]
    stated_seeds: tuple[str, ...]
    named_seed: str | None
    # Its hyperparameter `name`, which may be its own or its model's.
    title: str = ""

    @property
    def seed(self) -> tuple[str | None, ...]:
        return (*self.stated_seeds, self.named_seed)

    @property
    def recipe(self) -> str:
        return json.dumps(self.values, sort_keys=True)


def _words(name: str) -> str:
    """Returns the words of a name in lower case, with spaces between them."""
    return " ".join(re.findall(r"[A-Z]?[a-z\d]+|[A-Z]+(?![a-z])", name)).lower()


def _split_seed(text: str) -> tuple[str, str | None]:
    """Returns the text less its last part that gives a seed and less any time, and that seed or None."""
    for pattern in _SEED_PARTS:
        if matches := list(pattern.finditer(text)):
            last = matches[-1]
            return _MOMENT.sub("", text[: last.start()] + text[last.end() :]), last[1]
    return text, None


def _only_names(run: str, name: str, value: Any) -> bool:
    """Returns whether a hyperparameter only says which run this is, or where it ran."""
    words = _words(name)
    if _RUN_KEY.search(words) and not _INPUT_KEY.search(words):
        return True
    if not isinstance(value, str):
        return False
    folders = run.split("/")
    is_for_output = words in ("save", "out", "output", "log", "logs")
    is_path_into_run = "/" in value and (is_for_output or f"/{'/'.join(folders[-2:])}/" in f"/{value}/")
    return is_path_into_run or (bool(_TITLE_KEY.search(words)) and value == folders[-1])


def _is_seed(name: str, value: Any) -> bool:
    return bool(_SEED_KEY.search(_words(name))) and not isinstance(value, bool)


def _without_seeds(value: Any, seeds: Container[str | None]) -> Any:
    """Returns a value without the parts of its texts that give one of these seeds, and with whole numbers as floats."""
    if isinstance(value, list):
        return [_without_seeds(each, seeds) for each in value]
    if isinstance(value, str):
        rest, seed = _split_seed(value)
        return rest if seed in seeds else value
    return float(value) if type(value) is int and abs(value) < 2**53 else value


def _read_run(name: str, hyperparameters: dict[str, Any]) -> _Run:
    seeds = {key: value for key, value in hyperparameters.items() if _is_seed(key, value)}
    stem, named_seed = _split_seed(name)
    is_spelt_out = bool(_SEED_PARTS[0].search(name))
    if seeds and not is_spelt_out and named_seed not in list(map(str, seeds.values())):
        # In `vit_s16` with the seed 42, the number is something else.
        stem, named_seed = name, None
    own_seeds = {named_seed, *map(str, seeds.values())} - {None}
    values = {}
    for key, value in hyperparameters.items():
        if key not in seeds and not _only_names(name, key, value):
            values[key] = _without_seeds(value, own_seeds)
    stated = tuple(f"{key}={value}" for key, value in sorted(seeds.items()) if value is not None)
    return _Run(name, stem, values, stated, named_seed, str(hyperparameters.get("name")))


def _grouped(runs: Iterable[_Run], key: Callable[[_Run], Hashable]) -> list[list[_Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _with_values_of_namesakes(runs: list[_Run]) -> list[_Run]:
    """Gives a run without hyperparameters, such as one that crashed early, those that its other seeds agree on."""
    completed = []
    for namesakes in _grouped(runs, lambda run: run.stem):
        described = [run for run in namesakes if run.values or run.stated_seeds]
        agree = len({run.recipe for run in described}) == 1
        for run in namesakes:
            if agree and run not in described and run.named_seed is not None:
                run = replace(described[0], name=run.name, named_seed=run.named_seed)
            completed.append(run)
    return completed


def _have_distinct_seeds(runs: list[_Run]) -> bool:
    return len({run.seed for run in runs}) == len(runs)


def _split_by_names(alike: list[_Run]) -> list[list[_Run]]:
    """Splits runs with the same hyperparameters, where their names show that they differ in more than their seed."""
    by_stem = _grouped(alike, lambda run: run.stem)
    for parts in (by_stem, _grouped(alike, lambda run: run.title)):
        if len(parts) > 1 and all(len(part) > 1 for part in parts):
            return parts
    has_repeated_seeds = len({run.stated_seeds for run in alike}) < len(alike)
    return by_stem if has_repeated_seeds else [alike]


def _group_by_seed(runs: list[_Run], doubts: list[str]) -> list[list[_Run]]:
    """Groups the runs that differ only in their seed, and adds a sentence to `doubts` where that is not certain."""
    groups = []
    # Hyperparameters that lack the seed may lack much else, so the names must then agree too.
    for alike in _grouped(runs, lambda run: (run.recipe, None if run.stated_seeds else run.stem)):
        namesakes = _split_by_names(alike)
        for group in namesakes:
            if _have_distinct_seeds(group):
                groups.append(group)
            else:
                groups += [[run] for run in group]
        if all(len(group) == 1 for group in namesakes) and len({run.seed for run in alike}) > 1:
            doubts.append(
                f"{short_list([run.name for run in alike], 3)} have the same hyperparameters, and some the same seed, "
                "so they are not grouped; list what makes a setting in `setting`"
            )
    return groups


def _shown(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _names_of(groups: list[list[_Run]], keys: list[str]) -> list[str]:
    """Names the groups by the first of these that tells them all apart: a few values, their stems, or more values."""
    firsts = [group[0] for group in groups]
    differing = keys or differing_names([run.values for run in firsts])
    by_values = [
        ", ".join(f"{key}={_shown(run.values[key])}" for key in differing if key in run.values) for run in firsts
    ]
    by_stems = []
    by_runs = []
    for first, *others in groups:
        shares_stem = all(run.stem == first.stem for run in others)
        by_stems.append(first.stem if shares_stem else "")
        by_runs.append(f"{first.name} and {len(others)} more" if others else first.name)
    choices = [by_values, by_stems] if keys or len(differing) <= _MOST_VALUES_IN_A_NAME else [by_stems]
    # A group that has no name of one kind takes that of its first run.
    for names in choices:
        if all(names) and len(set(names)) == len(names):
            return names
    mixed = [stem or fallback for stem, fallback in zip(by_stems, by_runs, strict=True)]
    return mixed if len(set(mixed)) == len(mixed) else by_runs


def _group_by_keys(hyperparameters: dict[str, dict[str, Any]], keys: list[str], doubts: list[str]) -> list[list[_Run]]:
    """Groups the runs by the values of these hyperparameters. A run that has none of them stands alone."""
    known = {name for values in hyperparameters.values() for name in values}
    unknown = [key for key in keys if key not in known]
    if unknown:
        doubts.append(f"`setting` lists {unknown[0]!r}, which no run has{did_you_mean(unknown[0], known)}")
    runs = []
    for name, values in hyperparameters.items():
        listed = {} if unknown else {key: values[key] for key in keys if key in values}
        runs.append(_Run(name, name, listed, (), None))
    return _grouped(runs, lambda run: (run.recipe, None if run.values else run.name))


def group_runs(hyperparameters: dict[str, dict[str, Any]], keys: list[str]) -> Grouping:
    """Returns the settings of the runs that have these hyperparameters. `keys` is the job's `setting`."""
    in_order = {name: hyperparameters[name] for name in sorted(hyperparameters, key=natural_order)}
    doubts: list[str] = []
    if keys:
        groups = _group_by_keys(in_order, keys, doubts)
    else:
        runs = [_read_run(name, values) for name, values in in_order.items()]
        groups = _group_by_seed(_with_values_of_namesakes(runs), doubts)
    names = _names_of(groups, keys)
    settings = [Setting(name, [run.name for run in group]) for name, group in zip(names, groups, strict=True)]
    return Grouping(settings, doubts)


def telling_names(by_run: dict[str, dict[str, Any]]) -> list[str]:
    """Lists the hyperparameters whose values differ between these runs, apart from those that only name a run."""
    telling = [
        {name: value for name, value in values.items() if not _only_names(run, name, value)}
        for run, values in by_run.items()
    ]
    return differing_names(telling)
