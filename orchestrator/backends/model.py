"""The interface of a restored model, as evaluators see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import xxhash

from orchestrator.backends.shared.inputs import Port
from orchestrator.backends.shared.preparing import Answer, Preparer, Question
from orchestrator.core.errors import EvaluationError, JobError, short_list
from orchestrator.protocol.messages import BROKEN_WEIGHTS
from orchestrator.protocol.task import Label
from orchestrator.runtime.labels import Labelling

# The kind of an output's last ops. "bounded" is any other that keeps it within 0 to 1, such as a blend of sigmoids.
Ending = Literal["softmax", "sigmoid", "bounded", "logarithm", "linear"] | None


@dataclass(frozen=True)
class LossHint:
    """What an output's loss says of the task. `family` is None for a loss that we do not know."""

    family: Literal["binary", "categorical", "hinge", "ctc", "regression"] | None = None
    from_logits: bool | None = None
    class_axis: int | None = None
    ignored_class: int | None = None


@dataclass(frozen=True)
class Padding:
    """The values that a model looks for in its inputs, as it would to mask them."""

    values: frozenset[float] = frozenset()
    # False for a format that does not pass a mask on with the outputs.
    is_mask_known: bool = False


@dataclass(frozen=True)
class Output:
    """One of a model's outputs."""

    # The names that the data may use for its labels. The first is the output's own name.
    names: tuple[str, ...]
    # Where its labels are in a tuple, if the model's outputs have an order.
    position: int | None = None


@dataclass(frozen=True)
class TokenCounts:
    """How many tokens count in each example's loss, and how the trainer batched the examples for its own."""

    counts: np.ndarray
    batch_size: int
    # Whether it left out the examples in which no token counts.
    drops_empty: bool
    # Whether each batch counted the same, and not by its number of examples.
    weighs_batches_alike: bool


@dataclass
class Prediction:
    """What a model returns for one batch. Outputs, masks and losses are keyed as the job's `scored_outputs` are."""

    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    # True where a position counts.
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    example_losses: np.ndarray | None = None
    # This is set where the loss is a mean over tokens.
    tokens: TokenCounts | None = None


@dataclass(frozen=True)
class OwnFigure:
    """A metric as the framework's own evaluation reports it."""

    name: str
    value: float
    uses_weights: bool = True
    takes_logits: bool = True
    takes_one_hot: bool = False
    # False where the trainer gave it code or settings of its own.
    is_standard: bool = True


def choose(what: str, wanted: str | None, candidates: Sequence[str], key: str) -> str:
    """Returns the wanted candidate, or the only one if none is wanted.

    Otherwise it raises EvaluationError, which tells the user to make the choice in the job's `key`.
    """
    if wanted is None and len(candidates) == 1:
        return candidates[0]
    if wanted is not None and wanted in candidates:
        return wanted
    problem = f"cannot tell which {what} is meant" if wanted is None else f"the model has no {what} {wanted!r}"
    advice = "in `metrics`, name" if key == "metrics" else f"set `{key}` to"
    raise EvaluationError(f"{problem}; {advice} one of: {short_list(candidates, 12) or '(none were found)'}")


def _is_broken(array: np.ndarray) -> bool:
    """Returns whether an array holds NaN or infinity. Masks hold -inf on purpose, and a lone number may be a marker."""
    return array.size > 1 and "float" in array.dtype.name and not array.max() < np.inf


def digest_of(weights: Iterable[np.ndarray]) -> str | None:
    """Returns a digest of the arrays' bytes, which also tells whether they are broken, or None without arrays."""
    digest = xxhash.xxh3_128()
    has_weights = False
    is_broken = False
    for each in weights:
        array = np.ascontiguousarray(each).reshape(-1)
        digest.update(array.view(np.uint8).data)
        has_weights = True
        is_broken = is_broken or _is_broken(array)
    if not has_weights:
        return None
    return BROKEN_WEIGHTS + digest.hexdigest() if is_broken else digest.hexdigest()


class Recurrence(ABC):
    """Runs a policy that has a memory on many episodes at once. Its caller keeps each episode's state."""

    # Whether the model could also keep the state itself, for one episode at a time.
    replaces_own_state = False

    def __init__(self, first_state: list[np.ndarray], inputs: list[Port]) -> None:
        # The state with which one episode starts.
        self.first_state = first_state
        # The model's inputs that take the observation.
        self.inputs = inputs

    @abstractmethod
    def step(self, observations: Any, state: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the policy's output and the next state. Every array has a row for each episode."""

    def first_inputs(self, observations: Any) -> Any:
        """Returns what the model's own `stage` takes for these observations, at the start of an episode."""
        return observations


class Model(ABC):
    """A model with a checkpoint's weights, ready to run on batches.

    A subclass needs only `stage` and `run`. The other members say more about the model, where its framework can.
    """

    # Whether its framework's classes lie on the last axis unless something says otherwise.
    has_usual_class_axis = True
    # For a policy: whether its outputs are the very actions that its trainer gave the environment.
    gives_actions = False
    takes_action_masks = False
    # The action masks of the batch that runs next.
    action_masks: np.ndarray | None = None
    # Whether it runs as it was written, without any of its back end's shortcuts. This may change between batches.
    is_plain = False
    # Whether `run` returns its outputs. One that writes answers is spared that where no metric reads them.
    gives_outputs = True
    # Whether its text comes only from `answers`. Its outputs predict each token from the right ones before it.
    writes_text = False
    # Whether its loss comes from `loss_of_set`, and not with each batch.
    has_loss_of_set = False
    # Whether its trainer's own code decides how it is evaluated, as a `test_step` or a `validation_step` does.
    has_own_step = False
    # How many batches the second opinion runs. Three let two run side by side.
    batches_to_try = 3
    # The source of `own_figures`, as messages to the user name it.
    judge = "Keras's evaluate"

    def __init__(self, inputs: list[Port], outputs: list[Output]) -> None:
        # A model that does not declare its outputs fills them in once it has run.
        self.inputs = inputs
        self.outputs = outputs
        self.preparer: Preparer | None = None
        # The label that each output stands for, where the checkpoint says so.
        self.classes: list[Label] = []
        # Whether `classes` are only those of the model that it was tuned from.
        self.are_classes_guessed = False
        # Each batch's share of the worker's threads, while batches run side by side.
        self.threads_for_each_batch = 1
        # How to read an output's labels for the model's own loss.
        self.labelling: Callable[[Output], Labelling] = lambda _: Labelling()

    @property
    def ops(self) -> set[str]:
        """The types of the ops that it runs, as far as they are known."""
        return set()

    def operations(self, x: Any) -> set[str]:
        """Returns the names of the operations that it runs for these inputs, or none if they are unknown.

        The model must have run before.
        """
        return self.ops

    @property
    def is_pure(self) -> bool:
        """Whether batches may run at the same time, which needs a forward pass without state or randomness."""
        return False

    @property
    def scales_its_inputs(self) -> bool:
        """Whether its inputs are scaled for it, by its own layers or by its preparer."""
        return False

    @property
    def has_half_precision(self) -> bool:
        """Whether it computes with 16-bit floats."""
        return False

    @abstractmethod
    def stage(self, x: Any) -> list[Any]:
        """Converts a batch's inputs to what `run` takes. Models with equal `staging_key`s can share the result."""

    @property
    def staging_key(self) -> tuple:
        """A value that is equal for models that stage their inputs alike."""
        return type(self), tuple(self.inputs)

    @cached_property
    def identity(self) -> object:
        """A token for this very model. Unlike `id`, it is never reused after the model is freed."""
        return object()

    @abstractmethod
    def run(self, staged: list[Any]) -> Prediction:
        """Runs the model on a staged batch, and returns the outputs that the job scores."""

    def predict(self, staged: list[Any]) -> np.ndarray:
        """Runs the model on a staged batch, and returns the first scored output."""
        return next(iter(self.run(staged).outputs.values()))

    def answers(self, questions: Sequence[Question], room: int) -> Iterator[dict[int, Answer]]:
        """Answers its preparer's questions, and yields some answers at a time by the index of their question.

        `room` is the number of tokens that the set's longest reference takes.
        """
        raise NotImplementedError

    def all_outputs(self, staged: list[Any]) -> list[np.ndarray]:
        """Runs the model on a staged batch, and returns its outputs as a list."""
        return list(self.run(staged).outputs.values())

    def run_with_loss(self, staged: list[Any], targets: Any) -> Prediction:
        """Runs the model as `run` does, and adds its own loss on the targets that `stage_targets` returned."""
        raise self._no_loss()

    def stage_targets(self, staged: list[Any], y: Any, weights: Any) -> Any:
        """Converts labels and weights to what `run_with_loss` takes. Raises EvaluationError if there is no loss."""
        raise self._no_loss()

    def loss_of_set(self, batches: Callable[[], Iterable[tuple[Any, Any, Any]]]) -> float:
        """Returns the loss over a whole set. `batches` yields the inputs, labels and weights of each batch."""
        raise self._no_loss()

    @staticmethod
    def _no_loss() -> EvaluationError:
        return EvaluationError(
            "the metric `loss` needs a model that has one; compile the model in `model`, "
            "or use `cross_entropy` or `mse`"
        )

    def scored(self, key: str) -> Output:
        """Returns the output that a key of the job's `scored_outputs` stands for."""
        names = [output.names[0] for output in self.outputs]
        config_key = "metrics" if key else "output"
        name = choose("output", key or None, names, config_key)
        return self.outputs[names.index(name)]

    def is_scored_as(self, output: Output, key: str) -> bool:
        """Returns whether the job scores this output under that key.

        A job that wants only the total loss of several outputs scores none of them.
        """
        with suppress(EvaluationError):
            return self.scored(key) == output
        return False

    def part_for(self, output: Output, given: Any, what: str = "labels") -> Any:
        """Returns the labels or weights for this output, out of those for several.

        Raises JobError if nothing says which they are.
        """
        if isinstance(given, dict):
            for name in output.names:
                if name in given:
                    return given[name]
            other_names = {name for other in self.outputs if other != output for name in other.names}
            if len(given) == 1 and other_names.isdisjoint(given):
                return next(iter(given.values()))
            problem = f"the data has {what} for {short_list(given)}, but none for the output {output.names[0]!r}"
        elif isinstance(given, tuple):
            if len(given) == 1:
                return given[0]
            if output.position is not None and output.position < len(given):
                return given[output.position]
            problem = f"the data has {len(given)} sets of {what}, and nothing says which is for {output.names[0]!r}"
        else:
            return given
        raise JobError(f"{problem}; give them under that name")

    def ending(self, key: str) -> Ending:
        """Returns the kind of a scored output's last ops, or None. It is known only after the first prediction."""
        return None

    def loss_hint(self, output: Output) -> LossHint:
        """Returns what the loss of this output says of the task."""
        return LossHint()

    @property
    def padding(self) -> Padding:
        return Padding()

    @property
    def fills_gaps(self) -> bool:
        """Whether it may handle NaN inputs on purpose. Others may turn NaN into a number by accident, as a ReLU can."""
        return not self.ops or bool(self.ops & {"IsNan", "IsFinite"})

    def own_figures(self, x: Any, y: Any, weights: Any) -> dict[tuple[str, str], OwnFigure]:
        """Returns what the framework's own evaluation reports, by scored output and by our name for the metric."""
        return {}

    def weights_digest(self) -> str | None:
        """Returns a digest that is equal for the same weights, whatever file they came from, or None."""
        return None

    def begin(self, seed: int) -> None:  # noqa: B027
        """Makes a model that samples, or that keeps state, start each evaluation alike."""

    def require_actions(self, space: Any) -> None:  # noqa: B027
        """Raises EvaluationError if a policy knows that it was trained for another space of actions."""

    def require_observations(self, starts: Any) -> None:  # noqa: B027
        """Raises EvaluationError if a policy knows that it was trained on other observations than these.

        `starts` holds the first observations of some episodes.
        """

    def recurrence(self, observations: Any) -> Recurrence | None:
        """Returns how a policy carries state from step to step, or None if it has none that can be passed in."""
        return None

    def reset_state(self) -> None:  # noqa: B027
        """Forgets what earlier inputs left behind, as between episodes."""

    @property
    def remembers_inputs(self) -> bool:
        """Whether running it leaves state behind, which `reset_state` clears."""
        return False

    @property
    def rows_of_state(self) -> int:
        """The size of the batch for which it keeps state."""
        return 1

    @property
    def carries_batches_over(self) -> bool:
        """Whether its outputs are known to depend on the batches before, so that none may be left out."""
        return self.remembers_inputs


def in_fixed_batches(run: Callable[[list[Any]], Prediction], arrays: Iterable[Any], size: int) -> Prediction:
    """Runs a model whose batch size is part of its graph. The last batch is padded, and the padding is dropped."""
    arrays = [np.asarray(array) for array in arrays]
    count = len(arrays[0])
    parts = []
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)
        parts.append(run([array[rows] for array in arrays]))

    def joined(pieces: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return {key: np.concatenate([piece[key] for piece in pieces])[:count] for key in pieces[0]}

    return Prediction(joined([part.outputs for part in parts]), joined([part.masks for part in parts]))
