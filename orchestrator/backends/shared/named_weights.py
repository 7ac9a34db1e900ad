"""Finds a model's weights among those that a checkpoint stores by name. Names have dots between their parts."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from orchestrator.backends.shared.differences import NO_AVERAGES, Differences
from orchestrator.config.jobs import RestoringJob
from orchestrator.core.errors import EvaluationError, did_you_mean, short_list

Shapes = Mapping[str, tuple[int, ...] | None]

# A part of a name under which only training keeps anything.
_FOR_TRAINING = re.compile(
    r"(\w+_)?(opt_state|optim|optimi[sz]er|scheduler|rng)s?(_\w+|[A-Z]|\d+)?"
    r"|(\w+_)?(criterion|loss|losses|metrics?)(_(fn|fct|func|function|state|state_dict))?"
    r"|(grad|amp|loss)_scaler(_state_dict)?|callbacks|loops|hyper_parameters|averaging_state|n_averaged"
    r"|(train|val|valid|test)_(acc|accuracy|f1|auc|auroc)|(global_)?step|epoch"
)
_AVERAGES = re.compile(r"(?i:(?<![a-z])(ema|swa|averaged?|shadow)(?![a-z]))")


@dataclass
class Stored:
    """The weights that a checkpoint holds."""

    shapes: Shapes
    # The names that need not be used, such as a best score beside the weights.
    optional: Collection[str] = ()
    # Where the averages are, if their name does not say so.
    averages: str | None = None


@dataclass
class Wanted:
    """The weights that a model needs."""

    # A shape is None where the model will take any.
    shapes: Shapes
    optional: Collection[str] = ()
    # For each name, all the names under which the model has that tensor. A file may hold any one of them.
    tied: Mapping[str, list[str]] = field(default_factory=dict)


def is_for_training(name: str) -> bool:
    """Returns whether the name is that of state which only training needs, such as an optimiser's."""
    return any(map(_FOR_TRAINING.fullmatch, name.split(".")))


def _splits(name: str) -> list[tuple[str, str]]:
    """Returns each way to split a name into a prefix and the rest. A prefix is empty or ends in a dot."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    return [(name[:start], name[start:]) for start in starts]


def _top_level_entries(names: Collection[str]) -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in names if not is_for_training(name)))


def _names_under(key: str, names: list[str]) -> list[str]:
    """Returns the names under that entry, at the top level or else deeper. Raises EvaluationError if there are none."""
    chosen = [name for name in names if name.startswith(f"{key}.")]
    if not chosen:
        chosen = [name for name in names if f".{key}." in name and not is_for_training(name)]
    if not chosen:
        entries = _top_level_entries(names)
        raise EvaluationError(
            f"the checkpoint has no entry {key!r}, only {short_list(entries, 12)}{did_you_mean(key, entries)}"
        )
    return chosen


def candidate_names(stored: Stored, job: RestoringJob) -> list[str]:
    """Returns the stored names that the job's `checkpoint_key` and `weights` leave to choose from."""
    names = list(stored.shapes)
    if job.checkpoint_key:
        names = _names_under(job.checkpoint_key.replace("/", "."), names)
    if job.weights == "ema":
        if stored.averages:
            names = [name for name in names if name.startswith(f"{stored.averages}.")]
        else:
            names = [name for name in names if _AVERAGES.search(name)]
        if not names:
            raise EvaluationError(NO_AVERAGES)
    return names


def _differences(prefix: str, names: list[str], stored: Stored, wanted: Wanted) -> Differences:
    """Returns how the stored weights under this prefix differ from the wanted ones."""
    found = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    differences = Differences()
    for name, shape in wanted.shapes.items():
        if name in found and shape is not None:
            differences.compare_shapes(name, stored.shapes[prefix + name] or (), shape)
        elif name not in wanted.optional and found.isdisjoint(wanted.tied.get(name, [name])):
            differences.missing.append(name)
    used = {prefix + name for name in wanted.shapes}
    differences.unexpected = [
        name for name in names if name not in used and name not in stored.optional and not is_for_training(name)
    ]
    return differences


def _ambiguity_error(prefixes: list[str], stored: Stored) -> EvaluationError:
    places = [prefix.rstrip(".") or "the top level" for prefix in prefixes]
    averaged = stored.averages or next(filter(_AVERAGES.search, places), None)
    advice = f', or weights = "ema" for the averages in {averaged}' if averaged else ""
    return EvaluationError(
        f"the checkpoint holds {len(places)} sets of weights that fit the model: {short_list(places, 12)}; "
        f"set `checkpoint_key` to one{advice}"
    )


def _likely_prefixes(names: list[str], wanted: Wanted, job: RestoringJob) -> list[str]:
    """Returns the prefixes under which the model may be stored, those with the most of its names first."""
    counts = Counter(prefix for name in names for prefix, rest in _splits(name) if rest in wanted.shapes)
    likely = [prefix for prefix, _ in counts.most_common(50)]
    prefixes = [prefix for prefix in likely if job.checkpoint_key or not is_for_training(prefix)]
    if not prefixes and job.weights:
        # Averages may be a callback's state.
        prefixes = likely
    return prefixes or [""]


def match(stored: Stored, wanted: Wanted, job: RestoringJob) -> dict[str, str]:
    """Returns the stored name for each of the model's names that is stored.

    Raises EvaluationError unless exactly one set of stored weights fits the model exactly.
    """
    if not wanted.shapes:
        raise EvaluationError("the model has no weights, so nothing of the checkpoint would be used")
    names = candidate_names(stored, job)
    prefixes = _likely_prefixes(names, wanted, job)
    differences = {prefix: _differences(prefix, names, stored, wanted) for prefix in prefixes}
    fitting = [prefix for prefix, each in differences.items() if not each.missing and not each.reshaped]
    if len(fitting) > 1:
        raise _ambiguity_error(fitting, stored)
    prefix = fitting[0] if fitting else min(differences, key=lambda each: len(differences[each]))
    advice = ""
    if fitting and not any(name.startswith(prefix) for name in differences[prefix].unexpected):
        advice = f'; if only {prefix[:-1]} is the model, set checkpoint_key = "{prefix[:-1]}"'
    differences[prefix].check(advice)
    present = set(names)
    return {name: prefix + name for name in wanted.shapes if prefix + name in present}
