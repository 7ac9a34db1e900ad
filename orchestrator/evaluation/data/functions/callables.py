"""Data that a user's function returns: arrays, a `tf.data.Dataset`, or any iterable of batches."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.registry import seed_libraries
from orchestrator.backends.shared.pipelines import without_the_wait
from orchestrator.backends.torch.lightning import data_modules
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError
from orchestrator.core.usercode import load_callable
from orchestrator.evaluation.data.batch import as_array, as_arrays, as_labels, common_length, is_several_arrays
from orchestrator.evaluation.data.columns import room_for_spare_columns
from orchestrator.evaluation.data.functions import endless, torch_data
from orchestrator.evaluation.data.source import DataSource, DependsOnModel, Needs, Opener, Parts, batch_size
from orchestrator.runtime.arrays import leaves, mapped, sliced
from orchestrator.runtime.attempt import seed_everything

_BATCH_ADVICE = "if the function gives single examples, batch them, as with `.batch(32)`; otherwise reshape them"


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def _by_column(value: Any, names: list[str], *, needs_all: bool) -> Any:
    """A data frame meets the model's inputs or outputs by name, where the names match."""
    if not _is_frame(value):
        return value
    found = [name for name in names if name in value.columns]
    # One name among columns of numbers is chance: a lone input takes them all.
    is_meant = len(found) > 1 or len(value.columns) == 1 or _has_text(value)
    if found and is_meant and (found == names or not needs_all):
        return {name: value[name] for name in found}
    if len(value.columns) > 1 and _has_text(value):
        raise DependsOnModel(
            "its data frame has columns of text, and the model's inputs are not named as its columns are; "
            "return only numeric columns, or a dict with an array for each input"
        )
    return value


def _has_text(frame: Any) -> bool:
    return any(isinstance(cell, str) for cell in np.asarray(frame[:100]).flat)


def _is_named_batch(value: Any, needs: Needs) -> bool:
    """A dict of `x`, `y` and `weight`. With `y`, it may have other columns too, unless they are the model's inputs."""
    if not isinstance(value, dict) or "x" not in value:
        return False
    others = value.keys() - {"x", "y", "weight"}
    return not others or ("y" in value and not {port.name for port in needs.inputs} & {"y", *others})


def _columns_among(x: Any, job: DatasetJob, needs: Needs) -> tuple[Any, dict[str, Any]]:
    """Returns the inputs without the columns that only describe examples, and all columns that might."""
    if not isinstance(x, dict) and not _is_frame(x):
        return x, {}
    ports = [port.name for port in needs.inputs]
    described = [name for name in job.example_columns if name in x and name not in (*ports, *job.inputs)]
    names = [name for name in x if isinstance(name, str)]
    found = {
        name: as_array(x[name])
        for name in (*names[: room_for_spare_columns(None)], *described)
        if not isinstance(x[name], dict | tuple)
    }
    if isinstance(x, dict):
        return {name: each for name, each in x.items() if name not in described}, found
    if isinstance(job.features, list) and set(job.features) <= set(x.columns):
        return x[job.features], found
    # A slice of numbers may well be an input too.
    return x.drop(columns=[name for name in described if name in (job.id, job.group) or _has_text(x[[name]])]), found


def _parts(value: Any, job: DatasetJob, needs: Needs) -> Parts:
    columns, value = {}, torch_data.as_batch(value)
    if _is_named_batch(value, needs):
        columns = {
            name: as_array(each)
            for name, each in value.items()
            if name != "x" and not isinstance(each, dict | tuple | type(None))
        }
        value = value["x"], value.get("y"), value.get("weight")
    x, *rest = value if isinstance(value, tuple) else (value,)
    if len(rest) > 2 or x is None:
        raise JobError(f"it gave {value!r:.60}; it must give (x, y), (x, y, weight) or a batched tf.data.Dataset")
    y, weights = (*rest, None, None)[:2]
    x, among_inputs = _columns_among(x, job, needs)
    x = _by_column(x, [port.name for port in needs.inputs], needs_all=True)
    y = _by_column(y, list(needs.outputs), needs_all=False)
    shape: Any = () if y is None or isinstance(y, list) else getattr(leaves(y)[0], "shape", ())
    x = as_arrays(tuple(x) if is_several_arrays(x, shape[0] if len(shape) else None) else x)
    count = len(leaves(x)[0]) if leaves(x)[0].ndim else None
    y, weights = (tuple(part or ()) if is_several_arrays(part, count) else part for part in (y, weights))
    columns = among_inputs | columns
    described = {name: each for name, each in columns.items() if name in job.example_columns or each.shape == (count,)}
    return x, as_labels(y), as_arrays(weights), described


def _names_of(parts: Parts) -> str:
    return repr(mapped(lambda array: array.shape[1:], parts))


def _in_memory(returned: Any, job: DatasetJob, needs: Needs) -> DataSource:
    *parts, columns = _parts(returned, job, needs)
    count = common_length(*parts)
    step = batch_size(job, sum(math.ceil(array.size / max(count, 1)) for array in leaves(parts[0])), needs.batch_size)

    def read() -> Iterator[Parts]:
        return (sliced(tuple(parts), slice(start, start + step)) for start in range(0, count, step))

    has_frames = any(map(_is_frame, leaves(returned)))
    advice = "list the model's columns in `features`" if has_frames else None
    return DataSource(read, count, _names_of(tuple(parts)), read_columns=lambda: columns, shape_advice=advice)


def opener(reference: str, job: DatasetJob, base: Path) -> Opener:
    function = load_callable(reference, base)

    data_module = None

    def call() -> Any:
        nonlocal data_module
        # The same shuffle and the same augmentation for every checkpoint.
        seed_everything(job.seed)
        seed_libraries(job.seed)
        returned, data_module = data_modules.call_for_loader(function)
        return returned

    unread = [call()]
    first = unread[0]
    if isinstance(first, list) and len(first) in (2, 3) and not isinstance(first[0], tuple):
        first = tuple(first)
    is_batches = isinstance(first, Iterable) or hasattr(first, "__getitem__")
    is_of_examples = torch_data.is_dataset(first)
    if not is_of_examples and (isinstance(first, tuple | Mapping | str) or hasattr(first, "shape") or not is_batches):
        return partial(_in_memory, first, job)
    if not job.max_examples:
        endless.refuse_endless(first)
    has_length = endless.has_length(first)
    is_sampled_by_index = job.max_examples is not None and has_length and torch_data.has_indices(first)
    has_frames, size = False, None

    def converted(batch: Any, needs: Needs) -> Parts:
        nonlocal has_frames
        # What these give depends on the model's inputs.
        has_frames = has_frames or any(map(_is_frame, leaves(batch))) or bool(job.example_columns)
        parts = _parts(batch, job, needs)
        if not isinstance(batch, Mapping):
            torch_data.require_real_weights(first, parts[2])
        return parts

    def read(needs: Needs) -> Iterator[Parts]:
        batches: Any = unread.pop() if unread else call()
        if is_sampled_by_index and not needs.keeps_order:
            batches = torch_data.sample_of(batches, job)
        batches = torch_data.batches_of(batches, job, needs.batch_size) if is_of_examples else batches
        # Keras's PyDataset does not end by itself.
        is_indexed = hasattr(batches, "__getitem__") and hasattr(batches, "__len__")
        each = (batches[index] for index in range(len(batches))) if is_indexed else batches
        each = without_the_wait(batches) if hasattr(batches, "cardinality") else each
        each = map(partial(data_modules.after_hooks, data_module), each) if data_module else each
        parts = (converted(batch, needs) for batch in each)
        return parts if job.max_examples or has_length else endless.watched(parts)

    warnings = torch_data.doubts_about(first)

    def open_for(needs: Needs) -> DataSource:
        nonlocal size
        if size is None and job.max_examples and has_length and not is_sampled_by_index:
            # A fair sample needs the number of examples, which only reading tells of batches.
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
