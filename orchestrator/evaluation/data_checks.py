"""Whether a job's data means to a model what it meant to its trainer."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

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
    classes = job.for_output("classes", output)
    if not isinstance(classes, str):
        return list(classes or ())
    lines = [line.strip() for line in read_lines(absolute(classes, base), "classes", job.encoding)]
    labels: list[Label] = [line for line in lines if line]
    if twice := [label for label, count in Counter(labels).items() if count > 1]:
        raise JobError(f"{classes} lists {twice[0]!r} twice; give each class a label of its own")
    return labels


def classes_of_the_data(datasets: Datasets) -> list[Label]:
    found = [(dataset.text, dataset.source.classes) for dataset in datasets if dataset.source.classes]
    for text, classes in found:
        if classes != found[0][1]:
            raise JobError(
                f"{text} has the classes {short_list(classes)}, but {found[0][0]} has {short_list(found[0][1])}; "
                "set `classes` to the trainer's folders, in the order of their names"
            )
    return list(found[0][1]) if found else []


def require_labels(job: DatasetJob, datasets: Datasets) -> None:
    for dataset in datasets:
        if dataset.first.y is None and (needing := job.metrics_needing_labels):
            raise JobError(f"{dataset.text} has no labels, which {needing[0]} needs; {dataset.source.label_advice}")


def require_example_columns(job: DatasetJob, datasets: Datasets) -> None:
    """A named set may lack one, as long as another has it."""
    known = {name for dataset in datasets for name in dataset.first.columns}
    for key, names in (("id", [job.id]), ("slices", job.slices), ("group", [job.group])):
        for name in (name for name in names if name and name not in known):
            offered = sorted(name for name in known if not name.startswith(":"))
            hint = did_you_mean(name, offered) or (f"; it has {short_list(offered, 12)}" if offered else "")
            advice = (
                '; have it give a dict such as {"x": x, "y": y, ' + f'"{name}": values}}'
                if datasets.first.is_function
                else ""
            )
            raise JobError(
                f"`{key}` names {name!r}, but {datasets.first.text} has no such column or array{advice or hint}"
            )


def columns_in_order(job: DatasetJob, datasets: Datasets, earlier: Settled) -> list[str]:
    """Where nothing but a table's own order says which column is which, all of a job's tables must agree on it."""
    tables = [dataset for dataset in datasets if dataset.source.columns]
    for dataset in () if job.features else tables:
        with dataset.blamed():
            require_same_order(dataset.source.columns, tables[0].source.columns, f"{tables[0].text} has")
            require_same_order(dataset.source.columns, earlier.columns, "the job's earlier scores came from")
            # `id`, `slices` and `group` make no new version, so they must not take a column away from its scores.
            if earlier.descriptions and (lost := set(earlier.columns) - set(dataset.source.columns)) & {
                *job.example_columns
            }:
                raise JobError(
                    f"{min(lost)!r} was an input for the job's earlier scores; list the model's columns in `features`"
                )
    return tables[0].source.columns if tables else []


def require_filled_gaps(dataset: Dataset, batch: Batch, seen: list[BatchOutput], model: Model) -> None:
    if (gap := dataset.source.first_gap()) is None or not batch.has_gaps:
        return
    # A model that is broken altogether is no fault of the gaps.
    is_spoilt = any(0 < len(broken_rows(each)[0]) < batch.size for each in seen)
    if is_spoilt or not model.fills_gaps:
        raise JobError(
            f"{dataset.text}: {gap}, and the model does not fill gaps; fill them as the trainer did, "
            "in the file or with `transform`, or remove those rows"
        )


def require_harmless_padding(job: DatasetJob, dataset: Dataset, model: Model, log: Callable[..., None]) -> None:
    """Ragged rows are padded for a model that takes only dense ones, if the shortest then gives what it does alone."""
    x = dataset.first.head(FIXED_BATCH_SIZE).x
    ragged = [array for array in leaves(x) if isinstance(array, Ragged)]
    if not ragged or any(port.layout == "ragged" for port in model.inputs):
        return
    lengths = ragged[0].lengths
    shortest = np.where(lengths > 0, lengths, lengths.max()).argmin()
    try:
        alone, padded = (
            model.all_outputs(model.stage(sliced(x, np.array(rows))))
            for rows in ([shortest], [shortest, lengths.argmax()])
        )
        common = [b[tuple(slice(size) for size in a.shape)] for a, b in zip(alone, padded, strict=True)]
        is_harmless = all(
            a.dtype.kind != "f" or np.allclose(a, b, 1e-3, 1e-5, equal_nan=True)
            for a, b in zip(alone, common, strict=True)
        )
    except (EvaluationError, ValueError):
        is_harmless = False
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
