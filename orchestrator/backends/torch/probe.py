"""Looks inside an `nn.Module` through forward hooks."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from orchestrator.backends.shared.probe import Probe, Unsupported, is_broken
from orchestrator.backends.torch.model import TorchModel
from orchestrator.backends.torch.restoring import as_array
from orchestrator.runtime.dumps import Recorded

# With more rows, the outputs of all of a language model's layers would fill the memory.
_MOST_ROWS = 32


class ModuleProbe(Probe):
    """Probes a TorchModel, a policy or a bare module. Only the first can be run on a batch."""

    def __init__(self, model: Any) -> None:
        self._model = model
        if isinstance(model, torch.nn.Module):
            self._module = model
        else:
            self._module = getattr(model, "policy", None) or model.module

    def variables(self) -> list[tuple[str, np.ndarray, bool]]:
        trainable = {name for name, each in self._module.named_parameters() if each.requires_grad}
        tensors = (*self._module.named_parameters(), *self._module.named_buffers())
        return [(name, as_array(each), name in trainable) for name, each in tensors if each.is_floating_point()]

    def _layer_outputs(self, batch: Any, is_wanted: Callable[[str, Any], bool]) -> list[tuple[str, np.ndarray]]:
        """Runs the batch, and returns the name and output of each wanted layer in the order in which they ran."""
        if not isinstance(self._model, TorchModel):
            raise Unsupported("this job does not give its model batches that we can look at")
        outputs: list[tuple[str, np.ndarray]] = []

        def note(name: str, returned: Any) -> None:
            first = returned[0] if isinstance(returned, tuple) and returned else returned
            if isinstance(first, torch.Tensor):
                outputs.append((name, as_array(first).copy()))

        with ExitStack() as hooks, torch.no_grad():
            for name, layer in self._module.named_modules():
                if name and is_wanted(name, layer):
                    hooks.enter_context(layer.register_forward_hook(lambda _, __, out, name=name: note(name, out)))
            self._model.call(self._model.stage(batch.head(_MOST_ROWS).x))
        return outputs

    def activations(self, batch: Any) -> dict[str, np.ndarray]:
        return dict(self._layer_outputs(batch, lambda _, layer: not list(layer.children())))

    def record(self, batch: Any, is_wanted: Callable[[str], bool]) -> list[Recorded]:
        return [
            Recorded(name, 0, values) for name, values in self._layer_outputs(batch, lambda name, _: is_wanted(name))
        ]

    def first_non_finite(self, batch: Any) -> tuple[str, np.ndarray] | None:
        for name, values in self._layer_outputs(batch, lambda *_: True):
            if is_broken(values):
                return name, values
        return None
