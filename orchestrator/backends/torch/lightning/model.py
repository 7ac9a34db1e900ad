"""A LightningModule. Its outputs are those of `forward`, and its loss is the one that `Trainer.validate` gives."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from orchestrator.backends.interface import Log
from orchestrator.backends.model import OwnFigure, Prediction
from orchestrator.backends.torch.lightning import overrides
from orchestrator.backends.torch.lightning.validation import USE_THE_NETWORK, Validation
from orchestrator.backends.torch.model import TorchModel
from orchestrator.backends.torch.setup import seed_library
from orchestrator.config.jobs import PredictingJob
from orchestrator.core.errors import EvaluationError, short_list
from orchestrator.runtime.arrays import agree, leaves, mapped, sliced

_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_METRIC = re.compile(r"(?:val(?:id|idation)?[_/ .-])?(acc|accuracy|mae|mse|rmse)(?:[_/]val(?:id|idation)?)?")
_TRIAL_ROWS = 4
_ROUNDING = 1e-3


def _as_batch(arguments: tuple, options: dict[str, Any], labels: Any) -> Any:
    """Returns `(*inputs, labels)`, or a dict with `labels` for inputs that go by name."""
    if options and not arguments:
        return options | {"labels": labels}
    parts = [*arguments, *leaves(labels)]
    return parts[0] if len(parts) == 1 else parts


def _made_up_labels(arguments: tuple, options: dict[str, Any]) -> torch.Tensor:
    """Returns labels that alternate between 0 and 1, one for each example of these inputs."""
    return torch.arange(len(leaves((arguments, options))[0])) % 2


@dataclass
class _Trace:
    """Records which layers with weights run, and the input of the first."""

    first_input: torch.Tensor | None = None
    layers: list[str] = field(default_factory=list)
    # By layer: a sum of its weights, and whether it was in training mode.
    states: dict[str, tuple[float, bool]] = field(default_factory=dict)

    def _note(self, name: str, layer: Any, given: tuple) -> None:
        if not self.layers and given and isinstance(given[0], torch.Tensor):
            self.first_input = given[0].detach().flatten().double()
        self.layers.append(name)
        total = sum(float(each.detach().nan_to_num().sum()) for each in layer.parameters())
        self.states.setdefault(name, (total, layer.training))

    def follow(self, module: Any) -> list[Any]:
        """Puts hooks on the module's innermost layers with weights, and returns their handles."""
        innermost = {name: each for name, each in module.named_modules() if not list(each.children())}
        weighted = {name: each for name, each in innermost.items() if list(each.parameters())}
        return [each.register_forward_pre_hook(partial(self._note, name)) for name, each in weighted.items()]


def _require_same_layers(in_forward: _Trace, in_step: _Trace) -> None:
    """Raises EvaluationError if `validation_step` ran other layers than `forward`, or the same in another state."""
    only_in_forward = in_forward.states.keys() - in_step.states
    only_in_step = in_step.states.keys() - in_forward.states
    if only_in_forward and only_in_step:
        raise EvaluationError(
            f"validation_step runs {min(only_in_step)}, but `forward` runs {min(only_in_forward)}; have `model` return "
            "the network that is to be scored, and set `checkpoint_key` to its name"
        )
    changed = [name for name, state in in_step.states.items() if in_forward.states.get(name, state) != state]
    if changed:
        raise EvaluationError(
            f"validation_step runs {changed[0]} with other weights or in another mode than `forward` does; have "
            '`model` return the network that is to be scored, and set `checkpoint_key` or weights = "ema"'
        )


class LightningModel(TorchModel):
    """A LightningModule, which is checked to compute the same in `forward` as in `validation_step`."""

    has_loss_of_set = True
    has_own_step = True
    judge = "Lightning's validate"

    def __init__(self, module: Any, job: PredictingJob, validation: Validation) -> None:
        super().__init__(module, job)
        self._validation = validation
        self.afresh = validation.started
        # The module as `load_from_checkpoint` would build it, where `model` gives other hyperparameters.
        self._as_trained: tuple[Validation, list[str]] | None = None

    def call(self, staged: list[Any]) -> Any:
        """Calls the module after its batch hooks. Raises EvaluationError if they change the labels."""
        hooks = [getattr(self.module, name) for name in _BATCH_HOOKS if overrides(self.module, name)]
        if not hooks:
            return super().call(staged)
        arguments, options = mapped(torch.clone, tuple(staged))
        labels = _made_up_labels(arguments, options)
        batch = _as_batch(arguments, options, labels.clone())
        for hook in hooks:
            batch = hook(batch, 0)
        changed = batch.pop("labels") if isinstance(batch, dict) else batch[-1]
        if changed.numel() != labels.numel() or (changed.flatten() != labels).any():
            raise EvaluationError(f"a batch hook of the module changes the labels; {USE_THE_NETWORK}")
        if isinstance(batch, dict):
            return super().call([(), batch])
        return super().call([tuple(batch[:-1]), options])

    def examine(self, x: Any, log: Log) -> None:
        if not self.job.wants_outputs and not overrides(self.module, "forward"):
            self.is_examined = True
            return
        super().examine(x, log)
        if self.job.wants_outputs and overrides(self.module, "validation_step"):
            self._require_same_network(sliced(x, slice(_TRIAL_ROWS)))

    def _require_same_network(self, x: Any) -> None:
        """Raises EvaluationError if `validation_step` runs another network than `forward`, or on other inputs.

        A step that scales its inputs, or runs other weights, would leave us scoring something else.
        """
        in_forward = _Trace()
        hooks = in_forward.follow(self.module)
        with torch.no_grad():
            self.call(self.stage(x))
        for hook in hooks:
            hook.remove()

        in_step = _Trace()
        generator_states: list[torch.Tensor] = []

        def before_step(module: Any) -> None:
            in_step.follow(module)
            generator_states.append(torch.get_rng_state())

        arguments, options = self.stage(x)
        try:
            self._validation.over([_as_batch(arguments, options, _made_up_labels(arguments, options))], before_step)
        except EvaluationError as error:
            # The batch is made up, so the step may well fail on it. But it must not lack what prepares its inputs.
            cause = error.__cause__
            if not in_step.layers and isinstance(cause, AttributeError) and cause.obj is None:
                raise
        if not (in_forward.layers and in_step.layers):
            return
        _require_same_layers(in_forward, in_step)
        forward_input = in_forward.first_input
        step_input = in_step.first_input
        is_random = not torch.equal(generator_states[0], torch.get_rng_state())
        if forward_input is None or step_input is None or is_random or forward_input.shape != step_input.shape:
            return
        if not torch.allclose(forward_input, step_input, equal_nan=True):
            raise EvaluationError(f"validation_step changes the inputs before the network gets them; {USE_THE_NETWORK}")

    def require_same_as_trained(self, as_trained: Validation, names: list[str], x: Any) -> None:
        """Raises EvaluationError if the module's outputs differ from those of the module as it was trained.

        `names` are the hyperparameters that it was built with other values of. Most of them change no score.
        `loss_of_set` compares the losses later.
        """
        self._as_trained = as_trained, names
        if not self.job.wants_outputs:
            return
        as_built = self.module
        outputs = []
        # The module as it was built comes last, so it is the one that stays.
        for module in (as_trained.started(), as_built):
            self.module = module
            seed_library(0)
            outputs.append(self.all_outputs(self.stage(x)))
        if not all(agree(first, second, _ROUNDING) for first, second in zip(*outputs, strict=True)):
            raise other_hyperparameters(names)

    def operations(self, x: Any) -> set[str]:
        return super().operations(x) if overrides(self.module, "forward") else set()

    def run(self, staged: list[Any]) -> Prediction:
        return super().run(staged) if self.job.wants_outputs else Prediction()

    def _as_batches(self, parts: Iterable[tuple[Any, Any, Any]]) -> Iterable[Any]:
        for x, y, weights in parts:
            arguments, options = self.stage(x)
            yield _as_batch(arguments, options, self.labels_for_own_loss(y, weights))

    def loss_of_set(self, batches: Callable[[], Iterable[tuple[Any, Any, Any]]]) -> float:
        if not overrides(self.module, "validation_step"):
            raise EvaluationError("the module has no validation_step, and so no `loss`; use `cross_entropy` or `mse`")

        def loss_by(validation: Validation) -> float:
            seed_library(self.job.seed)
            return validation.over(self._as_batches(batches())).loss()

        loss = loss_by(self._validation)
        if self._as_trained and not math.isclose(loss, loss_by(self._as_trained[0]), rel_tol=_ROUNDING):
            raise other_hyperparameters(self._as_trained[1])
        return loss

    def own_figures(self, x: Any, y: Any, weights: Any) -> dict[tuple[str, str], OwnFigure]:
        """Returns what the step logs under the usual names, unless it draws random numbers."""
        if weights is not None or y is None or not overrides(self.module, "validation_step"):
            return {}
        rounds = []
        for seed in (0, 1):
            seed_library(seed)
            figures = self._validation.over(self._as_batches([(x, y, None)])).figures
            rounds.append({name: float(value) for name, value in figures.items() if _METRIC.fullmatch(name)})
            if not rounds[0]:
                return {}
        # Torchmetrics has settings that give another measure under the same name.
        is_standard = all(
            getattr(each, "top_k", None) in (None, 1) and getattr(each, "threshold", 0.5) == 0.5
            for each in self.module.modules()
        )
        if rounds[0] != rounds[1]:
            return {}
        own_figures = {}
        for name, value in rounds[0].items():
            our_name = _METRIC.sub(r"\1", name)
            if our_name.startswith("acc"):
                our_name = "accuracy"
                if value > 1:  # It is a percentage.
                    value /= 100
            own_figures["", our_name] = OwnFigure(name, value, is_standard=is_standard)
        return own_figures


def other_hyperparameters(names: list[str]) -> EvaluationError:
    """Returns the error for a module that was built with other hyperparameters than it was trained with."""
    return EvaluationError(
        f"`model` builds the module with another {short_list(names)} than it was trained with; set `model` to the "
        "module's class, or to a function that takes `hyperparameters` and passes them on"
    )
