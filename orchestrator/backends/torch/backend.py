"""The back end for state dicts, whether `torch.save`, Lightning or safetensors wrote them."""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orchestrator.backends.eager import Builder
from orchestrator.backends.inputs import Port
from orchestrator.backends.interface import Backend, Contents, Log, ModelLoader, Restorer, Sample
from orchestrator.backends.model import Model
from orchestrator.backends.probe import Probe
from orchestrator.backends.torch import lightning, restoring
from orchestrator.backends.torch.files import load_saved
from orchestrator.backends.torch.model import TorchModel
from orchestrator.backends.torch.probe import ModuleProbe
from orchestrator.backends.torch.setup import bound_threads, seed_library
from orchestrator.config.jobs import ModelJob, PredictingJob, RestoringJob
from orchestrator.core.attempt import Attempt
from orchestrator.core.errors import EvaluationError, short_list
from orchestrator.core.hyperparameters import Hyperparameters
from orchestrator.core.messages import CheckpointCopy
from orchestrator.core.pickles import has_stand_in

_WARM_ARCHITECTURES = 4


def is_of_transformers(module: nn.Module) -> bool:
    inner = module.get_base_model() if hasattr(module, "peft_config") and hasattr(module, "get_base_model") else module
    return "transformers" in sys.modules and isinstance(inner, sys.modules["transformers"].PreTrainedModel)


def _with_own_hyperparameters(checkpoint: CheckpointCopy, saved: Any) -> CheckpointCopy:
    """Lightning's are in the checkpoint too, which is all that there is without a logger."""
    stored = lightning.stored_hyperparameters(saved).items()
    plain = {name: each for name, each in stored if not has_stand_in(each) and not isinstance(each, torch.Tensor)}
    if checkpoint.hyperparameters or not plain:
        return checkpoint
    return replace(checkpoint, hyperparameters=Hyperparameters(json.loads(json.dumps(plain, default=str))))


class Loader:
    def __init__(self, job: PredictingJob, base: Path) -> None:
        self.job, self.base, self.builder = job, base, Builder(job, base)
        self._warm: dict[str, TorchModel] = {}

    def build(self, checkpoint: CheckpointCopy, arguments: dict[str, Any] | None = None) -> nn.Module:
        module = self.builder.build(checkpoint, nn.Module, "a torch.nn.Module", arguments or {})
        lightning.configure(restoring.unwrapped(module))
        return module

    def wrap(self, module: nn.Module, checkpoint: CheckpointCopy) -> TorchModel:
        if not is_of_transformers(restoring.unwrapped(module)):
            return TorchModel(module, self.job)
        from orchestrator.backends.torch.transformers.model import TransformersModel

        return TransformersModel(module, self.job, self.base, None)

    def _restored(self, module: nn.Module, saved: Any, path: Path) -> nn.Module:
        inner, unpickle = restoring.unwrapped(module), partial(torch.load, path, "cpu", weights_only=False)
        saved = lightning.after_load_hook(inner, saved, unpickle if self.job.trust else None)
        restoring.restore(module, saved, self.job)
        lightning.attach_trainer(inner, saved)
        lightning.start_validation(inner, wants_loss=self.job.wants_loss)
        return module

    def _pickled_modules(self, saved: Any) -> list[nn.Module]:
        named = saved if isinstance(saved, dict) else {None: saved}
        parts = [named.get(self.job.checkpoint_key)] if self.job.checkpoint_key else named.values()
        return [] if self.builder else [part for part in parts if isinstance(part, nn.Module)]

    def load(self, checkpoint: CheckpointCopy, sample: Sample, seed: int, log: Log) -> Model:
        bound_threads()
        seed_library(seed)
        saved = load_saved(checkpoint.path, trust=self.job.trust)
        checkpoint, pickled = _with_own_hyperparameters(checkpoint, saved), self._pickled_modules(saved)
        arguments = lightning.arguments_for(self.builder.function, saved)
        key, build = self.builder.key(checkpoint) + repr(arguments), partial(self.build, checkpoint, arguments)
        if len(pickled) == 1 and not self.job.weights:
            model = self.wrap(pickled[0].eval(), checkpoint)
            lightning.start_validation(model.module, wants_loss=self.job.wants_loss)
        else:
            model = self._warm.pop(key) if key in self._warm else self.wrap(build(), checkpoint)
            self._restored(model.module, saved, checkpoint.path)
            model.afresh = lambda: self._restored(build(), saved, checkpoint.path)
        if others := lightning.other_hyperparameters(model.module, saved):
            log(f"`model` builds the module with another {short_list(others)} than it was trained with", "warning")
        if not model.is_examined:
            model.examine(sample(model), log)
        if not model.keeps_state:
            model.afresh = None  # It would hold on to the file.
            if not (pickled or lightning.has_life_cycle(model.module)):
                self._warm = dict(list(self._warm.items())[1 - _WARM_ARCHITECTURES :]) | {key: model}
        return model


class Torch(Backend):
    def loader(self, job: PredictingJob, base: Path) -> ModelLoader:
        return Loader(job, base)

    def restorer(self, target: Any, job: RestoringJob) -> Restorer:
        def restore(checkpoint: CheckpointCopy, _seed: int) -> str | None:
            module = target if isinstance(target, nn.Module) else target.policy
            restoring.restore(module, load_saved(checkpoint.path, trust=job.trust), job)
            return restoring.digest_of_weights(module)

        return restore

    def probe(self, attempt: Attempt) -> Probe:
        return ModuleProbe(attempt.model)

    def contents(self, checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> Contents:
        try:
            saved = load_saved(checkpoint.path, trust=job.trust)
        except EvaluationError as error:
            return Contents("PyTorch", [], has_architecture="whole model" in str(error), problem=str(error))
        tensors = {name: each for name, each in restoring.flattened(saved)[0].items() if isinstance(each, torch.Tensor)}
        variables = [
            Port(name, tuple(each.shape), str(each.dtype).removeprefix("torch.")) for name, each in tensors.items()
        ]
        version = saved.get("pytorch-lightning_version") if isinstance(saved, dict) else None
        name = f"Lightning {version}" if version else "PyTorch" if checkpoint.format == "torch" else "PyTorch weights"
        return Contents(name, variables, has_architecture=isinstance(saved, nn.Module))


BACKEND = Torch()
