"""Reads data that a user's function returns: arrays, a `tf.data.Dataset`, or any iterable of batches."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from inspect import isgenerator
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.registry import seed_libraries
from orchestrator.backends.shared.pipelines import iterate_without_shutdown_wait
from orchestrator.backends.torch.lightning import data_modules
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError
from orchestrator.core.usercode import load_callable
from orchestrator.evaluation.data.batch import as_array, as_arrays, as_labels, common_length, is_several_arrays
from orchestrator.evaluation.data.columns import room_for_spare_columns
from orchestrator.evaluation.data.functions import endless, torch_data
from orchestrator.evaluation.data.source import DataSource, DependsOnModel, ModelNeeds, Opener, Parts, batch_size
from orchestrator.runtime.arrays import leaves, mapped, sliced
from orchestrator.runtime.attempt import seed_everything

_BATCH_ADVICE = "if the function gives single examples, batch them, as with `.batch(32)`; otherwise reshape them"


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def _by_column(value: Any, names: list[str], *, needs_all: bool) -> Any:
    """Returns a data frame as a dict of the columns that match the model's inputs or outputs by name.

    Anything else, and a frame whose names do not match, is returned as it is. Raises DependsOnModel if such a frame has
    text among several columns.
    """
    if not _is_frame(value):
        return value
    matching = [name for name in names if name in value.columns]
    # One name among columns of numbers is chance: a lone input takes them all.
    is_meant = len(matching) > 1 or len(value.columns) == 1 or _has_text(value)
    if matching and is_meant and (matching == names or not needs_all):
        return {name: value[name] for name in matching}
    if len(value.columns) > 1 and _has_text(value):
        raise DependsOnModel(
            "its data frame has columns of text, and the model's inputs are not named as its columns are; "
            "return only numeric columns, or a dict with an array for each input"
        )
    return value


def _has_text(frame: Any) -> bool:
    return any(isinstance(cell, str) for cell in np.asarray(frame[:100]).flat)


def _is_named_batch(value: Any, needs: ModelNeeds) -> bool:
    """Returns whether the value is a dict of `x`, `y` and `weight`.

    With `y`, it may have other columns too, unless they are the model's inputs.
    """
    if not isinstance(value, dict) or "x" not in value:
        return False
    others = value.keys() - {"x", "y", "weight"}
    return not others or ("y" in value and not {port.name for port in needs.inputs} & {"y", *others})


def _columns_among(x: Any, job: DatasetJob, needs: ModelNeeds) -> tuple[Any, dict[str, Any]]:
    """Returns the inputs without the columns that only describe examples, and all columns that might."""
    if not isinstance(x, dict) and not _is_frame(x):
        return x, {}
    ports = [port.name for port in needs.inputs]
    described = [name for name in job.example_columns if name in x and name not in (*ports, *job.inputs)]
    names = [name for name in x if isinstance(name, str)]
    columns = {
        name: as_array(x[name])
        for name in (*names[: room_for_spare_columns(None)], *described)
        if not isinstance(x[name], dict | tuple)
    }
    if isinstance(x, dict):
        return {name: part for name, part in x.items() if name not in described}, columns
    if isinstance(job.features, list) and set(job.features) <= set(x.columns):
        return x[job.features], columns
    # A slice of numbers may well be an input too.
    dropped = [name for name in described if name in (job.id, job.group) or _has_text(x[[name]])]
    return x.drop(columns=dropped), columns


def _count_labels(y: Any) -> int | None:
    """Returns the number of examples, if the labels' shape tells it."""
    if y is None or isinstance(y, list):
        return None
    shape: Any = getattr(leaves(y)[0], "shape", ())
    return shape[0] if len(shape) else None


def _parts(value: Any, job: DatasetJob, needs: ModelNeeds) -> Parts:
    """Splits what the function gave into inputs, labels, weights and other columns, all as arrays."""
    value = torch_data.as_batch(value)
    columns = {}
    if _is_named_batch(value, needs):
        columns = {
            name: as_array(part)
            for name, part in value.items()
            if name != "x" and not isinstance(part, dict | tuple | type(None))
        }
        value = value["x"], value.get("y"), value.get("weight")
    x, *rest = value if isinstance(value, tuple) else (value,)
    if len(rest) > 2 or x is None:
        raise JobError(f"it gave {value!r:.60}; it must give (x, y), (x, y, weight) or a batched tf.data.Dataset")
    y, weights = (*rest, None, None)[:2]
    x, among_inputs = _columns_among(x, job, needs)
    x = _by_column(x, [port.name for port in needs.inputs], needs_all=True)
    y = _by_column(y, list(needs.outputs), needs_all=False)
    if is_several_arrays(x, _count_labels(y)):
        x = tuple(x)
    x = as_arrays(x)
    first_input = leaves(x)[0]
    count = len(first_input) if first_input.ndim else None
    if is_several_arrays(y, count):
        y = tuple(y)
    if is_several_arrays(weights, count):
        weights = tuple(weights or ())
    described = {
        name: column
        for name, column in (among_inputs | columns).items()
        if name in job.example_columns or column.shape == (count,)
    }
    return x, as_labels(y), as_arrays(weights), described


def _structure_of(parts: Parts) -> str:
    """Returns the parts' structure and their rows' shapes, as text that can be compared."""
    return repr(mapped(lambda array: array.shape[1:], parts))


def _in_memory(returned: Any, job: DatasetJob, needs: ModelNeeds) -> DataSource:
    """Returns a source that cuts whole arrays into batches."""
    *parts, columns = _parts(returned, job, needs)
    count = common_length(*parts)
    values_per_example = sum(math.ceil(array.size / max(count, 1)) for array in leaves(parts[0]))
    step = batch_size(job, values_per_example, needs.batch_size)

    def read() -> Iterator[Parts]:
        return (sliced(tuple(parts), slice(start, start + step)) for start in range(0, count, step))

    has_frames = any(map(_is_frame, leaves(returned)))
    advice = "list the model's columns in `features`" if has_frames else None
    return DataSource(read, count, _structure_of(tuple(parts)), read_columns=lambda: columns, shape_advice=advice)


def _is_whole_data(value: Any) -> bool:
    """Returns whether the value holds all examples as arrays, and is not something to take batches or examples from."""
    if torch_data.is_dataset(value):
        return False
    is_iterable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    return isinstance(value, tuple | Mapping | str) or hasattr(value, "shape") or not is_iterable


def _iterate(batches: Any) -> Iterable[Any]:
    """Returns the batches as something that a loop can go through to its end."""
    iterable = batches
    # Keras's PyDataset does not end by itself.
    if hasattr(batches, "__getitem__") and hasattr(batches, "__len__"):
        iterable = (batches[index] for index in range(len(batches)))
    if hasattr(batches, "cardinality"):
        iterable = iterate_without_shutdown_wait(batches)
    return iterable


def opener(reference: str, job: DatasetJob, base: Path) -> Opener:
    """Calls the user's function and returns an opener for its data. Unless that is arrays, each pass calls it anew."""
    function = load_callable(reference, base)

    data_module = None

    def call() -> Any:
        nonlocal data_module
        # Every checkpoint gets the same shuffle and the same augmentation.
        seed_everything(job.seed)
        seed_libraries(job.seed)
        returned, data_module = data_modules.call_for_loader(function)
        return returned

    # The first pass uses what this call returns.
    unread = [call()]
    first = unread[0]
    if isinstance(first, list) and len(first) in (2, 3) and not isinstance(first[0], tuple):
        first = tuple(first)
    if _is_whole_data(first):
        return partial(_in_memory, first, job)
    is_of_examples = torch_data.is_dataset(first)
    if not job.max_examples:
        endless.refuse_endless(first)
        if isgenerator(first) and (another := call()) is not first:
            endless.refuse_too_many(another)
            # Counting has used up random numbers, so the first pass needs a call of its own.
            unread.clear()
    has_length = endless.has_length(first)
    is_sampled_by_index = job.max_examples is not None and has_length and torch_data.has_indices(first)
    has_frames = False
    size = None

    def converted(batch: Any, needs: ModelNeeds) -> Parts:
        nonlocal has_frames
        # What these give depends on the model's inputs.
        has_frames = has_frames or any(map(_is_frame, leaves(batch))) or bool(job.example_columns)
        parts = _parts(batch, job, needs)
        if not isinstance(batch, Mapping):
            torch_data.require_real_weights(first, parts[2])
        return parts

    def read(needs: ModelNeeds) -> Iterator[Parts]:
        batches: Any = unread.pop() if unread else call()
        if is_sampled_by_index and not needs.keeps_order:
            batches = torch_data.sample_of(batches, job)
        if is_of_examples:
            batches = torch_data.batches_of(batches, job, needs.batch_size)
        batches = _iterate(batches)
        if data_module:
            batches = map(partial(data_modules.apply_batch_hooks, data_module), batches)
        parts = (converted(batch, needs) for batch in batches)
        return parts if job.max_examples or has_length else endless.watched(parts)

    warnings = torch_data.doubts_about(first)

    def open_for(needs: ModelNeeds) -> DataSource:
        nonlocal size
        if size is None and job.max_examples and has_length and not is_sampled_by_index:
            # A fair sample needs the number of examples, and for batches only reading them tells that.
            size = sum(common_length(*parts[:3]) for parts in read(needs))
        return DataSource(
            partial(read, needs),
            size,
            plan=needs if has_frames else None,
            shape_advice=_BATCH_ADVICE,
            # A sample of them is gathered into new batches.
            has_own_batches=not is_of_examples and (size or 0) <= (job.max_examples or 0),
            warnings=warnings,
        )

    return open_for
