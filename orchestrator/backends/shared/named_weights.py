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
    shapes: Shapes
    # Those that need not be used, such as a best score beside the weights.
    optional: Collection[str] = ()
    # Where the averages are, if their name does not say so.
    averages: str | None = None


@dataclass
class Wanted:
    # A shape is None where the model will take any.
    shapes: Shapes
    optional: Collection[str] = ()
    # For each name, all under which the model has that same tensor. A file may hold any one of them.
    tied: Mapping[str, list[str]] = field(default_factory=dict)


def is_for_training(name: str) -> bool:
    return any(map(_FOR_TRAINING.fullmatch, name.split(".")))


def _splits(name: str) -> list[tuple[str, str]]:
    return [("", name), *((name[: dot.end()], name[dot.end() :]) for dot in re.finditer(r"\.", name))]


def _entries(names: Collection[str]) -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in names if not is_for_training(name)))


def narrowed(stored: Stored, job: RestoringJob) -> list[str]:
    """The names that the job's keys leave to choose from."""
    names = list(stored.shapes)
    if key := (job.checkpoint_key or "").replace("/", "."):
        under_key = [name for name in names if name.startswith(f"{key}.")]
        if not (chosen := under_key or [name for name in names if f".{key}." in name and not is_for_training(name)]):
            entries = _entries(names)
            raise EvaluationError(
                f"the checkpoint has no entry {key!r}, only {short_list(entries, 12)}{did_you_mean(key, entries)}"
            )
        names = chosen
    if job.weights == "ema":
        place = stored.averages
        names = [name for name in names if (name.startswith(f"{place}.") if place else _AVERAGES.search(name))]
        if not names:
            raise EvaluationError(NO_AVERAGES)
    return names


def _differences(prefix: str, names: list[str], stored: Stored, wanted: Wanted) -> Differences:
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


def _two_candidates(prefixes: list[str], stored: Stored) -> EvaluationError:
    places = [prefix.rstrip(".") or "the top level" for prefix in prefixes]
    averaged = stored.averages or next(filter(_AVERAGES.search, places), None)
    advice = f', or weights = "ema" for the averages in {averaged}' if averaged else ""
    return EvaluationError(
        f"the checkpoint holds {len(places)} sets of weights that fit the model: {short_list(places, 12)}; "
        f"set `checkpoint_key` to one{advice}"
    )


def match(stored: Stored, wanted: Wanted, job: RestoringJob) -> dict[str, str]:
    """For each of the model's names that is stored, the stored name. Anything but an exact fit is an error."""
    if not wanted.shapes:
        raise EvaluationError("the model has no weights, so nothing of the checkpoint would be used")
    names = narrowed(stored, job)
    counts = Counter(prefix for name in names for prefix, rest in _splits(name) if rest in wanted.shapes)
    likely = [prefix for prefix, _ in counts.most_common(50)]
    prefixes = [prefix for prefix in likely if job.checkpoint_key or not is_for_training(prefix)]
    # Averages may be a callback's state.
    prefixes = prefixes or (likely if job.weights else [])
    found = {prefix: _differences(prefix, names, stored, wanted) for prefix in prefixes or [""]}
    fitting = [prefix for prefix, each in found.items() if not each.missing and not each.reshaped]
    if len(fitting) > 1:
        raise _two_candidates(fitting, stored)
    prefix = fitting[0] if fitting else min(found, key=lambda each: len(found[each]))
    is_all_elsewhere = fitting and not any(name.startswith(prefix) for name in found[prefix].unexpected)
    advice = f'; if only {prefix[:-1]} is the model, set checkpoint_key = "{prefix[:-1]}"' if is_all_elsewhere else ""
    found[prefix].check(advice)
    present = set(names)
    return {name: prefix + name for name in wanted.shapes if prefix + name in present}
