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
from orchestrator.core.usercode import describe_with_location
from orchestrator.runtime.arrays import agree, leaves, mapped, sliced

_TRIAL_ROWS = 4
_ENDINGS: dict[str, Ending] = {"Softmax": "softmax", "LogSoftmax": "logarithm", "Sigmoid": "sigmoid"}
_ENDINGS |= dict.fromkeys(("Addmm", "Mm", "Convolution", "MkldnnConvolution"), "linear")
_RESHAPING = ("View", "UnsafeView", "Squeeze", "Unsqueeze", "Permute", "Transpose", "T", "Clone", "ToCopy", "Alias")


def _ending_of(tensor: Any) -> Ending:
    """Returns the tensor's ending, from the last step that autograd recorded other than a reshaping."""
    step = getattr(tensor, "grad_fn", None)
    while step is not None:
        name = step.name().partition("Backward")[0]
        if name not in _RESHAPING:
            return _ENDINGS.get(name)
        step = step.next_functions[0][0]
    return None


def _snapshot(module: nn.Module) -> list[Any]:
    """Returns enough of the module's state to tell whether a call has left anything behind in it."""
    snapshot: list[Any] = []
    for layer in module.modules():
        for name, value in vars(layer).items():
            length = len(value) if isinstance(value, list | dict) else 0
            snapshot.append((name, id(value), length))
    snapshot += [restoring.as_array(buffer).tobytes() for buffer in module.buffers()]
    return snapshot


def _images_for(module: nn.Module) -> ImageShape:
    """Returns the form in which the module takes images. Its first convolution tells the number of channels."""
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
    """An `nn.Module`. `examine` must be called once it has its weights, to learn how it can be run."""

    def __init__(self, module: nn.Module, job: PredictingJob) -> None:
        self.module = restoring.unwrapped(module)
        super().__init__(self.module.forward, job)
        self.preparer = Preparer(getattr(job, "label", None), _images_for(module))
        self._float_type = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
        # Tables lose the difference between ids and amounts, so the model is tried with either.
        self._casting = "as given"
        self._is_channels_last = False
        self._endings: dict[str, Ending] = {}
        self._ranks: dict[str, int] = {}
        self._is_pure = False
        self._carries_over = False
        self.is_examined = False
        self.keeps_state = False
        # For a module that keeps state, this returns a new one as it was when it was restored.
        self.afresh: Callable[[], nn.Module] | None = None

    def as_tensor(self, array: np.ndarray) -> Any:
        kind = array.dtype.kind
        if self._casting == "as integers" and kind == "f" and (array == np.round(array)).all():
            kind = "i"
        elif self._casting == "as floats" and array.dtype == np.uint8 and array.ndim > 2:
            raise EvaluationError("the images are bytes, and the model takes floats; scale them in `transform`")
        if kind == "f" or self._casting == "as floats":
            dtype = self._float_type
        elif kind == "b" or array.dtype == np.uint8:
            dtype = None
        else:
            dtype = torch.int64
        tensor = torch.tensor(np.ascontiguousarray(array), dtype=dtype)
        if self._puts_channels_last and tensor.ndim == 4:
            return tensor.to(memory_format=torch.channels_last)
        return tensor

    @property
    def _puts_channels_last(self) -> bool:
        return self._is_channels_last and not self.is_plain

    @property
    def has_half_precision(self) -> bool:
        return self._float_type in (torch.float16, torch.bfloat16)

    def as_array(self, tensor: Any) -> np.ndarray | None:
        return restoring.as_array(tensor) if isinstance(tensor, torch.Tensor) else None

    @property
    def staging_key(self) -> tuple:
        return *super().staging_key, self._float_type, self._casting, self._puts_channels_last

    def call(self, staged: list[Any]) -> Any:
        """Calls the module on a staged batch, and returns whatever it returns."""
        # Staged batches serve every checkpoint, and a model may change its input in place.
        arguments, options = mapped(torch.clone, tuple(staged))
        return self.module(*arguments, **self.switches, **options)

    def _try_each_casting(self, x: Any) -> Any:
        """Keeps the first casting of the inputs with which the module runs, and returns what the module returned."""
        errors = []
        for casting in ("as given", "as floats", "as integers"):
            self._casting = casting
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
            f"the model fails on examples of shape {shapes}; correct the data, or set `transform`: "
            f"{describe_with_location(errors[0])}"
        ) from errors[0]

    def _prefer_channels_last(self, x: Any, expected: Prediction) -> None:
        """Switches to the channels-last layout if the module gives the expected outputs with it.

        Convolutions and pooling are much faster in that layout on a CPU, but a `view` of their output fails.
        """
        self._is_channels_last = True
        try:
            outputs = self.run(self.stage(x)).outputs
            self._is_channels_last = all(
                np.allclose(outputs[key], each, rtol=1e-3, atol=1e-4) for key, each in expected.outputs.items()
            )
        except Exception:
            self._is_channels_last = False

    def examine(self, x: Any, log: Log) -> None:
        """Runs a few examples to learn how to cast the inputs, and whether the module has state or randomness.

        The module must have its real weights.
        """
        x = sliced(x, slice(_TRIAL_ROWS))
        state_before = _snapshot(self.module)
        generator_before = torch.get_rng_state()
        returned = self._try_each_casting(x)
        self.keeps_state = _snapshot(self.module) != state_before
        is_random = not torch.equal(generator_before, torch.get_rng_state())
        if is_random:
            log("the model draws random numbers in eval mode; if that is F.dropout, give it training=self.training")
        self._is_pure = not (self.keeps_state or is_random or any(map(internals.has_hooks, self.module.modules())))
        if self.job.wants_outputs:
            self._examine_outputs(x, self.prediction(returned), is_random=is_random)
        self.is_examined = True

    def _examine_outputs(self, x: Any, expected: Prediction, *, is_random: bool) -> None:
        """Learns the outputs' ranks and endings, whether they depend on earlier batches, and the fastest layout."""
        self._ranks = {key: output.ndim for key, output in expected.outputs.items()}
        if self.keeps_state and not is_random:
            # Many modules only store their last features, for a plot or a loss.
            again = self.run(self.stage(x)).outputs
            self._carries_over = not all(agree(output, again[key], 1e-3) for key, output in expected.outputs.items())
        with torch.enable_grad():
            tensors = self.selected(self.call(self.stage(x)))
            self._endings = {key: _ending_of(tensor) for key, tensor in tensors.items()}
        del tensors  # They hold autograd's graph.
        if self._is_pure and any(isinstance(layer, nn.Conv2d) for layer in self.module.modules()):
            self._prefer_channels_last(x, expected)

    def operations(self, x: Any) -> set[str]:
        # Recurrent layers and scripts apply their activations where we cannot see them.
        opaque = nn.RNNBase | nn.RNNCellBase | torch.jit.ScriptModule
        if any(isinstance(layer, opaque) for layer in self.module.modules()):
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
        is_main_thread = threading.current_thread() is threading.main_thread()
        bound_threads(None if is_main_thread else self.threads_for_each_batch)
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
        """Converts labels to tensors for a module that computes its own loss.

        Raises EvaluationError if there are weights, or if the job wants the loss of a single output.
        """
        if weights is not None or any(self.job.outputs_with_loss):
            raise EvaluationError(
                "the model's own `loss` is its total, and takes no weights; use `cross_entropy` or `mse`"
            )

        def as_tensor(labels: Any) -> Any:
            return torch.tensor(labels, dtype=self._float_type if labels.dtype.kind == "f" else torch.int64)

        return mapped(as_tensor, y)

    def ending(self, key: str) -> Ending:
        return self._endings.get(key)

    def weights_digest(self) -> str | None:
        return restoring.digest_of_weights(self.module)
