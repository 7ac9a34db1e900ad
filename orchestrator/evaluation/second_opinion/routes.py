"""Runs a few batches with our shortcuts and without them, and chooses the route that the job then takes."""

import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from orchestrator.backends.model import Model, Prediction
from orchestrator.config.jobs import DatasetJob
from orchestrator.core.errors import JobError
from orchestrator.evaluation.data import Dataset, Datasets
from orchestrator.evaluation.data.batch import Batch
from orchestrator.evaluation.running import Runner
from orchestrator.protocol.task import Route
from orchestrator.runtime.arrays import Ragged, agree, aligned, leaves, sliced
from orchestrator.runtime.attempt import Attempt, seed_everything

# Fewer batches are tried where they are large.
_ENOUGH_BYTES = 8_000_000
_FEWEST_TO_HALVE = 4
# These are shares of the outputs' spread. A job is held only for a difference that is plainly more than rounding.
_ROUNDING = 1e-3
_ROUNDING_IN_HALF_PRECISION = 3e-2
_MARGIN_BEFORE_A_HOLD = 5


def start_afresh(model: Model, seed: int) -> None:
    """Seeds the random generators and clears the model's state, so that a run can be repeated."""
    seed_everything(seed)
    model.begin(seed)
    model.reset_state()


def rounding_of(model: Model) -> float:
    """Returns how far the model's outputs may differ by rounding alone."""
    return _ROUNDING_IN_HALF_PRECISION if model.has_half_precision else _ROUNDING


def _counted_outputs(prediction: Prediction, key: str) -> np.ndarray:
    """Returns one output with 0 at its masked positions."""
    outputs, mask = prediction.outputs[key], prediction.masks.get(key)
    if mask is None or outputs.dtype.kind != "f" or mask.shape != outputs.shape[: mask.ndim]:
        return outputs
    return np.where(aligned(mask, outputs.ndim), outputs, 0)


def _same_loss(first: float, second: float, tolerance: float) -> bool:
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-5) or (math.isnan(first) and math.isnan(second))


def are_same(expected: list[Prediction], actual: list[Prediction], tolerance: float) -> bool:
    """Returns whether two runs over the same batches agree in their outputs and their losses."""
    for first, second in zip(expected, actual, strict=True):
        for key in first.outputs:
            if not agree(_counted_outputs(first, key), _counted_outputs(second, key), tolerance):
                return False
        if not all(_same_loss(loss, second.losses[key], tolerance) for key, loss in first.losses.items()):
            return False
    return True


def _sample_of(dataset: Dataset, most: int) -> list[Batch]:
    """Returns the set's first batches: at most `most`, and fewer if they are large."""
    sample: list[Batch] = []
    for batch in dataset.batches():
        # A lone example that is left over at the end can be very slow, as `onednn.py` explains.
        if sample and batch.size == 1 < sample[0].size:
            break
        sample.append(batch)
        if len(sample) == most or sum(taken.bytes_when_staged for taken in sample) > _ENOUGH_BYTES:
            break
    return sample


@dataclass
class _Trial:
    """One model on a sample of one set."""

    model: Model
    dataset: Dataset
    sample: list[Batch]
    runner: Runner
    attempt: Attempt

    def run(self, batches: list[Batch], route: Route, seed_offset: int = 0) -> list[Prediction]:
        """Runs the batches afresh on the given route, and returns their predictions."""
        self.model.is_plain = route == "plain"
        start_afresh(self.model, self.attempt.request.seed + seed_offset)
        with closing(self.runner.predictions(self.model, self.dataset, batches, self.attempt)) as results:
            return [prediction for _, prediction in results]

    def is_random(self) -> bool:
        """Returns whether the model's outputs change with the seed."""
        first = self.run(self.sample, "plain")
        second = self.run(self.sample, "plain", seed_offset=1)
        return not are_same(first, second, rounding_of(self.model))

    def depends_on_its_batch(self, whole: Prediction) -> bool:
        """Returns whether the halves of the first batch, the later one first, give other outputs than the whole."""
        batch = self.sample[0]
        tolerance = _MARGIN_BEFORE_A_HOLD * rounding_of(self.model)
        start_afresh(self.model, self.attempt.request.seed)
        for rows in (slice(batch.size // 2, None), slice(batch.size // 2)):
            half = self.model.run(self.model.stage(sliced(batch.x, rows)))
            for key in whole.outputs:
                expected = _counted_outputs(whole, key)[rows]
                actual = _counted_outputs(half, key)
                # A model that pads texts by itself may give a narrower output for a half.
                common = tuple(map(slice, map(min, expected.shape, actual.shape)))
                if not agree(expected[common], actual[common], tolerance):
                    return True
        return False


def is_batched_by_default(job: DatasetJob, model: Model, dataset: Dataset) -> bool:
    """Returns whether we chose the batch size, and not the job, the data or the model."""
    is_fixed_by_the_model = any(port.shape and port.shape[0] for port in model.inputs)
    return not (job.batch_size or dataset.source.has_own_batches or is_fixed_by_the_model)


def _can_be_halved(job: DatasetJob, batch: Batch) -> bool:
    """Returns whether the batch can be tried in halves. Ragged rows have a check of their own, for padding."""
    is_ragged = any(isinstance(array, Ragged) for array in leaves(batch.x))
    return job.wants_outputs and batch.size >= _FEWEST_TO_HALVE and not is_ragged


def _route_for(job: DatasetJob, trial: _Trial) -> Route:
    """Returns the route for one set. Raises JobError if the outputs depend on batches that we chose."""
    model = trial.model
    sample = trial.sample
    tolerance = rounding_of(model)
    fast = trial.run(sample, "fast")
    # The reverse order shows whether a batch depends on those before it, unless the model is meant to remember them.
    order = slice(None) if model.remembers_inputs else slice(None, None, -1)
    plain = trial.run(sample[order], "plain")[order]
    route: Route = "fast"
    depends_on_batching = False
    if not are_same(plain, fast, tolerance):
        if trial.is_random():
            return "fast"
        in_order = trial.run(sample, "plain")
        route = "fast" if are_same(in_order, fast, tolerance) else "plain"
        depends_on_batching = not are_same(in_order, plain, _MARGIN_BEFORE_A_HOLD * tolerance)
        plain = in_order
    if not is_batched_by_default(job, model, trial.dataset):
        return route
    if not depends_on_batching and _can_be_halved(job, sample[0]):
        depends_on_batching = trial.depends_on_its_batch(plain[0]) and not trial.is_random()
    if depends_on_batching:
        raise JobError(
            f"the model's output for an example of {trial.dataset.text} depends on the other examples, so its "
            "scores depend on how they are batched; set `batch_size` to the one that the trainer evaluates with"
        )
    return route


def choose(job: DatasetJob, model: Model, datasets: Datasets, runner: Runner, attempt: Attempt) -> Route:
    """Returns "plain" if a shortcut changes the outputs. Raises JobError if our choice of batches does."""
    routes = []
    for dataset in datasets:
        sample = _sample_of(dataset, model.batches_to_try)
        routes.append(_route_for(job, _Trial(model, dataset, sample, runner, attempt)))
    if "plain" not in routes:
        return "fast"
    attempt.log("our shortcuts change this model's outputs, so it runs as it was written, which may be slower")
    return "plain"
