"""Checks that a job's data means to a model what it meant to its trainer."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.backends.model import Model
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import EvaluationError, JobError, did_you_mean, short_list
from orchestrator.core.files.textfiles import read_lines
from orchestrator.core.paths import absolute
from orchestrator.evaluation.data import Dataset, Datasets
from orchestrator.evaluation.data.batch import FIXED_BATCH_SIZE, Batch
from orchestrator.evaluation.data.files.tables import require_same_order
from orchestrator.evaluation.scores import broken_rows
from orchestrator.evaluation.task.evidence import BatchOutput
from orchestrator.protocol.task import Label, Settled
from orchestrator.runtime.arrays import Ragged, leaves, sliced


def configured_classes(job: DatasetJob, output: str, base: Path) -> list[Label]:
    """Returns the classes that the job lists for an output, or those in the file that it names."""
    classes = job.for_output("classes", output)
    if not isinstance(classes, str):
        return list(classes or ())
    lines = [line.strip() for line in read_lines(absolute(classes, base), "classes", job.encoding)]
    labels: list[Label] = [line for line in lines if line]
    if twice := [label for label, count in Counter(labels).items() if count > 1]:
        raise JobError(f"{classes} lists {twice[0]!r} twice; give each class a label of its own")
    return labels


def classes_of_the_data(datasets: Datasets) -> list[Label]:
    """Returns the classes that the data itself names. Raises JobError if two sets name different ones."""
    named = [dataset for dataset in datasets if dataset.source.classes]
    if not named:
        return []
    first = named[0]
    for dataset in named:
        if dataset.source.classes != first.source.classes:
            raise JobError(
                f"{dataset.text} has the classes {short_list(dataset.source.classes)}, "
                f"but {first.text} has {short_list(first.source.classes)}; "
                "set `classes` to the trainer's folders, in the order of their names"
            )
    return list(first.source.classes)


def require_labels(job: DatasetJob, datasets: Datasets) -> None:
    """Raises JobError if a metric needs labels and a set has none."""
    for dataset in datasets:
        if dataset.first.y is None and (needing := job.metrics_needing_labels):
            raise JobError(f"{dataset.text} has no labels, which {needing[0]} needs; {dataset.source.label_advice}")


def _advice_on_missing_column(name: str, known: set[str], dataset: Dataset) -> str:
    if dataset.is_function:
        return '; have it give a dict such as {"x": x, "y": y, ' + f'"{name}": values}}'
    offered = sorted(column for column in known if not column.startswith(":"))
    if hint := did_you_mean(name, offered):
        return hint
    return f"; it has {short_list(offered, 12)}" if offered else ""


def require_example_columns(job: DatasetJob, datasets: Datasets) -> None:
    """Raises JobError if `id`, `slices` or `group` names a column that none of the sets has."""
    known = {name for dataset in datasets for name in dataset.first.columns}
    for key, names in (("id", [job.id]), ("slices", job.slices), ("group", [job.group])):
        for name in names:
            if name and name not in known:
                advice = _advice_on_missing_column(name, known, datasets.first)
                raise JobError(f"`{key}` names {name!r}, but {datasets.first.text} has no such column or array{advice}")


def columns_in_order(job: DatasetJob, datasets: Datasets, earlier: Settled) -> list[str]:
    """Returns the input columns of the job's tables, in the order in which the model gets them.

    Where only a table's own order says which column is which, all tables must agree with each other and with the job's
    earlier scores. Raises JobError if they do not.
    """
    tables = [dataset for dataset in datasets if dataset.source.columns]
    if not tables:
        return []
    first = tables[0]
    if job.features:
        return first.source.columns
    for dataset in tables:
        with dataset.blamed():
            require_same_order(dataset.source.columns, first.source.columns, f"{first.text} has")
            require_same_order(dataset.source.columns, earlier.columns, "the job's earlier scores came from")
            # `id`, `slices` and `group` make no new version, so they must not take a column away from its scores.
            lost = set(earlier.columns) - set(dataset.source.columns)
            if earlier.descriptions and lost.intersection(job.example_columns):
                raise JobError(
                    f"{min(lost)!r} was an input for the job's earlier scores; list the model's columns in `features`"
                )
    return first.source.columns


def require_filled_gaps(dataset: Dataset, batch: Batch, outputs: list[BatchOutput], model: Model) -> None:
    """Raises JobError if the batch has missing values and the model does not fill them."""
    gap = dataset.source.first_gap()
    if gap is None or not batch.has_gaps:
        return
    # A model that is broken altogether is no fault of the gaps.
    is_spoilt = any(0 < len(broken_rows(output)[0]) < batch.size for output in outputs)
    if is_spoilt or not model.fills_gaps:
        raise JobError(
            f"{dataset.text}: {gap}, and the model does not fill gaps; fill them as the trainer did, "
            "in the file or with `transform`, or remove those rows"
        )


def _is_padding_harmless(model: Model, x: Any, lengths: np.ndarray) -> bool:
    """Returns whether the shortest row gives the same outputs alone as when it is padded to the longest."""
    shortest = np.where(lengths > 0, lengths, lengths.max()).argmin()
    try:
        alone = model.all_outputs(model.stage(sliced(x, np.array([shortest]))))
        padded = model.all_outputs(model.stage(sliced(x, np.array([shortest, lengths.argmax()]))))
        cropped = [wide[tuple(map(slice, narrow.shape))] for narrow, wide in zip(alone, padded, strict=True)]
        return all(
            expected.dtype.kind != "f" or np.allclose(expected, actual, rtol=1e-3, atol=1e-5, equal_nan=True)
            for expected, actual in zip(alone, cropped, strict=True)
        )
    except (EvaluationError, ValueError):
        return False


def require_harmless_padding(job: DatasetJob, dataset: Dataset, model: Model, log: Callable[..., None]) -> None:
    """Raises JobError if ragged rows must be padded for the model, and the padding changes its outputs.

    Data that is meant to be padded batch by batch passes if the job sets `batch_size`.
    """
    x = dataset.first.head(FIXED_BATCH_SIZE).x
    ragged = [array for array in leaves(x) if isinstance(array, Ragged)]
    if not ragged or any(port.layout == "ragged" for port in model.inputs):
        return
    lengths = ragged[0].lengths
    is_harmless = _is_padding_harmless(model, x, lengths)
    problem = f"{dataset.text}: its rows differ in length, and padding them changes the model's outputs"
    if is_harmless or len(set(lengths)) == 1:
        log(f"{dataset.text}: its rows are padded with 0, which makes no difference to this model")
    elif ragged[0].may_be_padded:
        if job.batch_size is None:
            raise JobError(f"{problem}; set `batch_size` to the trainer's, and each batch is padded to its longest row")
    else:
        raise JobError(
            f"{problem}; pad them as the trainer did, or give batches of one example, as batch_size = 1 does for arrays"
        )
