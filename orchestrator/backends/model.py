"""What evaluators need of a restored model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import xxhash

from orchestrator.backends.shared.inputs import Port
from orchestrator.backends.shared.preparing import Preparer
from orchestrator.core.errors import EvaluationError, JobError, short_list
from orchestrator.protocol.task import Label
from orchestrator.runtime.labels import Labelling

# What an output's last ops are. "bounded" is anything else that keeps it within 0 to 1, as a blend of sigmoids.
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
    # What the data may call its labels. The first is the output's own name.
    names: tuple[str, ...]
    # Where its labels are in a tuple, if the model's outputs have an order.
    position: int | None = None


@dataclass
class Prediction:
    """Outputs, masks and losses are keyed as the job's `scored_outputs` are."""

    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    # True where a position counts.
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    example_losses: np.ndarray | None = None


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
    if wanted is None and len(candidates) == 1:
        return candidates[0]
    if wanted is not None and wanted in candidates:
        return wanted
    problem = f"cannot tell which {what} is meant" if wanted is None else f"the model has no {what} {wanted!r}"
    advice = "in `metrics`, name" if key == "metrics" else f"set `{key}` to"
    raise EvaluationError(f"{problem}; {advice} one of: {short_list(candidates, 12) or '(none were found)'}")


def digest_of(weights: Iterable[np.ndarray]) -> str | None:
    digest, count = xxhash.xxh3_128(), 0
    for count, array in enumerate(weights, start=1):  # noqa: B007
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest() if count else None


class Model(ABC):
    """A back end's model needs only `stage` and `run`. The rest says more about it, where its framework can."""

    # Whether its framework's classes lie on the last axis unless something says otherwise.
    has_usual_class_axis = True
    # For a policy: whether its outputs are the very actions that its trainer gave the environment.
    gives_actions = False
    takes_action_masks = False
    # Those of the batch that runs next.
    action_masks: np.ndarray | None = None
    # Whether it runs as it was written, without any of its back end's shortcuts. This may change between batches.
    is_plain = False
    # Whether its loss comes from `loss_of_set`, and not with each batch.
    has_loss_of_set = False
    # Whether its trainer's own code decides how it is evaluated, as a `test_step` or a `validation_step` does.
    has_own_step = False
    # How many batches the second opinion runs. Three let two run side by side.
    batches_to_try = 3
    # What gives `own_figures`, as a user would call it.
    judge = "Keras's evaluate"

    def __init__(self, inputs: list[Port], outputs: list[Output]) -> None:
        # A model that does not declare its outputs fills them in once it has run.
        self.inputs, self.outputs = inputs, outputs
        self.preparer: Preparer | None = None
        # The label that each output stands for, where the checkpoint says so.
        self.classes: list[Label] = []
        # Whether those are only the ones of the model that it was tuned from.
        self.are_classes_guessed = False
        # Its share of the worker's, while batches run side by side.
        self.threads_for_each_batch = 1
        # How to read an output's labels for the model's own loss.
        self.labelling: Callable[[Output], Labelling] = lambda _: Labelling()

    @property
    def ops(self) -> set[str]:
        """The types of the ops that it runs, as far as they are known."""
        return set()

    def operations(self, x: Any) -> set[str]:
        """Returns the names of what it runs for these inputs, once it has run. They are none where that is unknown."""
        return self.ops

    @property
    def is_pure(self) -> bool:
        """Whether batches may run at the same time, which needs a forward pass without state or randomness."""
        return False

    @property
    def scales_its_inputs(self) -> bool:
        return False

    @property
    def has_half_precision(self) -> bool:
        return False

    @abstractmethod
    def stage(self, x: Any) -> list[Any]:
        """The data as the model takes it. Models with equal `staging_key`s can share the result."""

    @property
    def staging_key(self) -> tuple:
        return type(self), tuple(self.inputs)

    @cached_property
    def identity(self) -> object:
        """Unlike `id`, never the same as that of a model which is gone."""
        return object()

    @abstractmethod
    def run(self, staged: list[Any]) -> Prediction: ...

    def predict(self, staged: list[Any]) -> np.ndarray:
        """The first scored output."""
        return next(iter(self.run(staged).outputs.values()))

    def all_outputs(self, staged: list[Any]) -> list[np.ndarray]:
        return list(self.run(staged).outputs.values())

    def run_with_loss(self, staged: list[Any], targets: Any) -> Prediction:
        raise self._no_loss()

    def stage_targets(self, staged: list[Any], y: Any, weights: Any) -> Any:
        raise self._no_loss()

    def loss_of_set(self, batches: Callable[[], Iterable[tuple[Any, Any, Any]]]) -> float:
        """Returns the loss over a whole set. `batches` gives its inputs, labels and weights."""
        raise self._no_loss()

    @staticmethod
    def _no_loss() -> EvaluationError:
        return EvaluationError(
            "the metric `loss` needs a model that has one; compile the model in `model`, "
            "or use `cross_entropy` or `mse`"
        )

    def scored(self, key: str) -> Output:
        """The output behind one of the job's `scored_outputs`."""
        names = [output.names[0] for output in self.outputs]
        return self.outputs[names.index(choose("output", key or None, names, "metrics" if key else "output"))]

    def is_scored_as(self, output: Output, key: str) -> bool:
        """A job that wants only the total loss of several outputs scores none of them."""
        with suppress(EvaluationError):
            return self.scored(key) == output
        return False

    def part_for(self, output: Output, given: Any, what: str = "labels") -> Any:
        """Of labels or weights for several outputs, those for this one."""
        if isinstance(given, dict):
            others = {name for other in self.outputs if other != output for name in other.names}
            own = [name for name in output.names if name in given]
            if own or (len(given) == 1 and not others & given.keys()):
                return given[own[0] if own else next(iter(given))]
            problem = f"the data has {what} for {short_list(given)}, but none for the output {output.names[0]!r}"
        elif not isinstance(given, tuple):
            return given
        elif len(given) == 1 or (output.position is not None and output.position < len(given)):
            return given[0 if len(given) == 1 else output.position or 0]
        else:
            problem = f"the data has {len(given)} sets of {what}, and nothing says which is for {output.names[0]!r}"
        raise JobError(f"{problem}; give them under that name")

    def ending(self, key: str) -> Ending:
        """Known after the first prediction."""
        return None

    def loss_hint(self, output: Output) -> LossHint:
        return LossHint()

    @property
    def padding(self) -> Padding:
        return Padding()

    @property
    def fills_gaps(self) -> bool:
        """Other models may turn NaN into a number by accident, as a ReLU can."""
        return not self.ops or bool(self.ops & {"IsNan", "IsFinite"})

    def own_figures(self, x: Any, y: Any, weights: Any) -> dict[tuple[str, str], OwnFigure]:
        """What the framework's own evaluation gives, by scored output and by our name for the metric."""
        return {}

    def weights_digest(self) -> str | None:
        """Equal for the same weights, whatever file they came from."""
        return None

    def begin(self, seed: int) -> None:  # noqa: B027
        """Makes a model that samples, or that keeps state, start each evaluation alike."""

    def require_actions(self, space: Any) -> None:  # noqa: B027
        """For a policy that knows which actions it was trained for."""

    def require_observations(self, starts: Any) -> None:  # noqa: B027
        """For a policy that knows what it observed in training. `starts` has the first of some episodes."""

    def reset_state(self) -> None:  # noqa: B027
        """Forgets what earlier inputs left behind, as between episodes."""

    @property
    def remembers_inputs(self) -> bool:
        return False

    @property
    def carries_batches_over(self) -> bool:
        """Whether its outputs are known to depend on the batches before, so that none may be left out."""
        return self.remembers_inputs


def in_fixed_batches(run: Callable[[list[Any]], Prediction], arrays: Iterable[Any], size: int) -> Prediction:
    """For a model whose batch size is part of its graph: the last batch is padded, and the padding dropped."""
    arrays = [np.asarray(array) for array in arrays]
    count, parts = len(arrays[0]), []
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)
        parts.append(run([array[rows] for array in arrays]))

    def joined(pieces: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return {key: np.concatenate([piece[key] for piece in pieces])[:count] for key in pieces[0]}

    return Prediction(joined([part.outputs for part in parts]), joined([part.masks for part in parts]))
