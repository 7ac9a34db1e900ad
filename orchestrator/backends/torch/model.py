"""An `nn.Module`, and what one small batch shows of it."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from orchestrator.backends.interface import Log
from orchestrator.backends.model import Ending, Prediction
from orchestrator.backends.shared.eager import EagerModel
from orchestrator.backends.shared.inputs import ImageShape
from orchestrator.backends.shared.preparing import Preparer
from orchestrator.backends.torch import internals, restoring
from orchestrator.backends.torch.setup import bound_threads, seed_library
from orchestrator.config.jobs import PredictingJob
from orchestrator.core.errors import EvaluationError, OrchestratorError
from orchestrator.core.usercode import located
from orchestrator.runtime.arrays import agree, leaves, mapped, sliced

_TRIAL_ROWS = 4
_ENDINGS: dict[str, Ending] = {"Softmax": "softmax", "LogSoftmax": "logarithm", "Sigmoid": "sigmoid"}
_ENDINGS |= dict.fromkeys(("Addmm", "Mm", "Convolution", "MkldnnConvolution"), "linear")
_RESHAPING = ("View", "UnsafeView", "Squeeze", "Unsqueeze", "Permute", "Transpose", "T", "Clone", "ToCopy", "Alias")


def _ending_of(tensor: Any) -> Ending:
    """From the last step that autograd recorded."""
    step = getattr(tensor, "grad_fn", None)
    while step is not None and (name := step.name().partition("Backward")[0]) in _RESHAPING:
        step = step.next_functions[0][0]
    return None if step is None else _ENDINGS.get(name)


def _state_of(module: nn.Module) -> list[Any]:
    """Enough to tell whether a call has left anything behind in it."""
    members = [(name, value) for each in module.modules() for name, value in vars(each).items()]
    looks = [(name, id(value), len(value) if isinstance(value, list | dict) else 0) for name, value in members]
    return [*looks, *(restoring.as_array(buffer).tobytes() for buffer in module.buffers())]


def _images_for(module: nn.Module) -> ImageShape:
    first = next((each for each in module.modules() if isinstance(each, nn.Conv2d)), None)
    return ImageShape(None, first.in_channels if first else 3, is_channels_first=True, is_antialiased=True)


class _FunctionNames(torch.overrides.TorchFunctionMode):
    """Notes the name of each of PyTorch's functions that is called."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, arguments: tuple = (), options: Any = None) -> Any:
        self.names.add(getattr(function, "__name__", ""))
        return function(*arguments, **options or {})


class TorchModel(EagerModel):
    def __init__(self, module: nn.Module, job: PredictingJob) -> None:
        self.module = restoring.unwrapped(module)
        super().__init__(self.module.forward, job)
        self.preparer = Preparer(getattr(job, "label", None), _images_for(module))
        self._floats = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
        # Tables lose the difference between ids and amounts, so the model is tried with either.
        self._casting, self._is_channels_last = "as given", False
        self._endings: dict[str, Ending] = {}
        self._ranks: dict[str, int] = {}
        self._is_pure = self.is_examined = self.keeps_state = self._carries_over = False
        # Gives the module as it was restored, for one that keeps state.
        self.afresh: Callable[[], nn.Module] | None = None

    def as_tensor(self, array: np.ndarray) -> Any:
        kind = array.dtype.kind
        if self._casting == "as integers" and kind == "f" and (array == np.round(array)).all():
            kind = "i"
        elif self._casting == "as floats" and array.dtype == np.uint8 and array.ndim > 2:
            raise EvaluationError("the images are bytes, and the model takes floats; scale them in `transform`")
        is_float = kind == "f" or self._casting == "as floats"
        is_as_it_is = kind == "b" or array.dtype == np.uint8
        tensor = torch.tensor(
            np.ascontiguousarray(array), dtype=self._floats if is_float else None if is_as_it_is else torch.int64
        )
        return tensor.to(memory_format=torch.channels_last) if self._puts_channels_last and tensor.ndim == 4 else tensor

    @property
    def _puts_channels_last(self) -> bool:
        return self._is_channels_last and not self.is_plain

    @property
    def has_half_precision(self) -> bool:
        return self._floats in (torch.float16, torch.bfloat16)

    def as_array(self, tensor: Any) -> np.ndarray | None:
        return restoring.as_array(tensor) if isinstance(tensor, torch.Tensor) else None

    @property
    def staging_key(self) -> tuple:
        return *super().staging_key, self._floats, self._casting, self._puts_channels_last

    def call(self, staged: list[Any]) -> Any:
        # Staged batches serve every checkpoint, and a model may change its input in place.
        arguments, options = mapped(torch.clone, tuple(staged))
        return self.module(*arguments, **self.switches, **options)

    def _try_each_casting(self, x: Any) -> Any:
        errors = []
        for self._casting in ("as given", "as floats", "as integers"):
            try:
                with torch.no_grad():
                    return self.call(self.stage(x))
            except OrchestratorError:
                raise
            except Exception as error:
                errors.append(error)
        if isinstance(errors[0], NotImplementedError):
            raise EvaluationError("the model has no `forward`; have `model` return the network inside it")
        shapes = ", ".join(str(array.shape[1:]) for array in leaves(x))
        raise EvaluationError(
            f"the model fails on examples of shape {shapes}; correct the data, or set `transform`: {located(errors[0])}"
        ) from errors[0]

    def _prefer_channels_last(self, x: Any, expected: Prediction) -> None:
        """Convolutions and pooling are much faster so on a CPU, but a `view` of their output fails."""
        self._is_channels_last = True
        try:
            found = self.run(self.stage(x)).outputs
            self._is_channels_last = all(
                np.allclose(found[key], each, 1e-3, 1e-4) for key, each in expected.outputs.items()
            )
        except Exception:
            self._is_channels_last = False

    def examine(self, x: Any, log: Log) -> None:
        """Once it has real weights."""
        x, before, generator = sliced(x, slice(_TRIAL_ROWS)), _state_of(self.module), torch.get_rng_state()
        returned = self._try_each_casting(x)
        self.keeps_state, draws = _state_of(self.module) != before, not torch.equal(generator, torch.get_rng_state())
        if draws:
            log("the model draws random numbers in eval mode; if that is F.dropout, give it training=self.training")
        self._is_pure = not (self.keeps_state or draws or any(map(internals.has_hooks, self.module.modules())))
        if self.job.wants_outputs:
            expected = self.prediction(returned)
            self._ranks = {key: each.ndim for key, each in expected.outputs.items()}
            if self.keeps_state and not draws:
                # Many modules only store their last features, for a plot or a loss.
                again = self.run(self.stage(x)).outputs
                self._carries_over = not all(agree(each, again[key], 1e-3) for key, each in expected.outputs.items())
            with torch.enable_grad():
                self._endings = {key: _ending_of(each) for key, each in self.selected(self.call(self.stage(x))).items()}
            if self._is_pure and any(isinstance(each, nn.Conv2d) for each in self.module.modules()):
                self._prefer_channels_last(x, expected)
        self.is_examined = True

    def operations(self, x: Any) -> set[str]:
        # Recurrent layers and scripts apply their activations where we cannot see them.
        if any(
            isinstance(each, nn.RNNBase | nn.RNNCellBase | torch.jit.ScriptModule) for each in self.module.modules()
        ):
            return set()
        with torch.no_grad(), _FunctionNames() as seen:
            self.call(self.stage(x))
        return seen.names

    @property
    def is_pure(self) -> bool:
        return self._is_pure

    @property
    def remembers_inputs(self) -> bool:
        return self.keeps_state

    @property
    def carries_batches_over(self) -> bool:
        return self._carries_over

    def reset_state(self) -> None:
        if self.keeps_state and self.afresh:
            self.module = restoring.unwrapped(self.afresh())

    def begin(self, seed: int) -> None:
        seed_library(seed)

    def run(self, staged: list[Any]) -> Prediction:
        # Batches that run side by side share the cores.
        bound_threads(None if threading.current_thread() is threading.main_thread() else self.threads_for_each_batch)
        with torch.no_grad():
            prediction = self.prediction(self.call(staged))
        # A plain `squeeze()` takes the batch's axis from a batch of one.
        for key, output in prediction.outputs.items():
            if output.ndim + 1 == self._ranks.get(key) and len(leaves(tuple(staged))[0]) == 1:
                prediction.outputs[key] = output[None]
        return prediction

    def stage_targets(self, staged: list[Any], y: Any, weights: Any) -> Any:
        raise EvaluationError("a PyTorch module has no `loss` of its own; use `cross_entropy`, `mse` or a function")

    def labels_for_own_loss(self, y: Any, weights: Any) -> Any:
        if weights is not None or any(self.job.outputs_with_loss):
            raise EvaluationError(
                "the model's own `loss` is its total, and takes no weights; use `cross_entropy` or `mse`"
            )

        def as_tensor(labels: Any) -> Any:
            return torch.tensor(labels, dtype=self._floats if labels.dtype.kind == "f" else torch.int64)

        return mapped(as_tensor, y)

    def ending(self, key: str) -> Ending:
        return self._endings.get(key)

    def weights_digest(self) -> str | None:
        return restoring.digest_of_weights(self.module)
