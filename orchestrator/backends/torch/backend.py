"""The back end for state dicts, whether `torch.save`, Lightning or safetensors wrote them."""

import json
import sys
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orchestrator.backends.interface import Backend, Contents, Log, ModelLoader, Restorer, SampleInputs
from orchestrator.backends.model import Model
from orchestrator.backends.shared.builder import Builder
from orchestrator.backends.shared.inputs import Port
from orchestrator.backends.shared.probe import Probe
from orchestrator.backends.torch import averaging, lightning, restoring
from orchestrator.backends.torch.files import load_saved
from orchestrator.backends.torch.lightning.arguments import arguments_for, names_that_differ, stored_hyperparameters
from orchestrator.backends.torch.lightning.model import LightningModel, other_hyperparameters
from orchestrator.backends.torch.lightning.validation import Validation, checkpoint_for
from orchestrator.backends.torch.model import TorchModel
from orchestrator.backends.torch.probe import ModuleProbe
from orchestrator.backends.torch.setup import bound_threads, seed_library
from orchestrator.checkpoints.parsers.pickles import has_stand_in
from orchestrator.config.jobs import ModelJob, PredictingJob, RestoringJob
from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.hyperparameters import Hyperparameters
from orchestrator.protocol.messages import CheckpointCopy
from orchestrator.runtime.attempt import Attempt

_WARM_ARCHITECTURES = 4


def is_of_transformers(module: nn.Module) -> bool:
    """Returns whether the module is a model of Transformers, or a PEFT adapter on one."""
    is_adapter = hasattr(module, "peft_config") and hasattr(module, "get_base_model")
    inner = module.get_base_model() if is_adapter else module
    return "transformers" in sys.modules and isinstance(inner, sys.modules["transformers"].PreTrainedModel)


def _with_own_hyperparameters(checkpoint: CheckpointCopy, saved: Any) -> CheckpointCopy:
    """Returns the checkpoint with the hyperparameters that Lightning stored in it, unless it has some already.

    A run without a logger has them nowhere else.
    """
    stored = stored_hyperparameters(saved).items()
    plain = {name: each for name, each in stored if not has_stand_in(each) and not isinstance(each, torch.Tensor)}
    if checkpoint.hyperparameters or not plain:
        return checkpoint
    return replace(checkpoint, hyperparameters=Hyperparameters(json.loads(json.dumps(plain, default=str))))


class TorchLoader:
    """Builds modules and restores checkpoints into them. It keeps the last few architectures warm."""

    def __init__(self, job: PredictingJob, base: Path) -> None:
        self.job = job
        self.base = base
        self.builder = Builder(job, base)
        self._warm: dict[str, TorchModel] = {}

    def build(self, checkpoint: CheckpointCopy, arguments: dict[str, Any] | None = None) -> nn.Module:
        return self.builder.build(checkpoint, nn.Module, "a torch.nn.Module", arguments or {})

    def wrap(self, module: nn.Module) -> TorchModel:
        """Returns the Model that runs this module."""
        if not is_of_transformers(restoring.unwrapped(module)):
            return TorchModel(module, self.job)
        from orchestrator.backends.torch.transformers.model import TransformersModel

        return TransformersModel(module, self.job, self.base, None)

    def _restore(self, module: nn.Module, saved: Any) -> nn.Module:
        restoring.restore(module, saved, self.job)
        return module

    def _pickled_modules(self, saved: Any) -> list[nn.Module]:
        """Returns the whole modules in the checkpoint that the job could use. A job with `model` uses none."""
        if self.builder:
            return []
        entries = saved if isinstance(saved, dict) else {None: saved}
        parts = [entries.get(self.job.checkpoint_key)] if self.job.checkpoint_key else entries.values()
        return [part for part in parts if isinstance(part, nn.Module)]

    def load(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        bound_threads()
        seed_library(seed)
        saved = load_saved(checkpoint.path, trust=self.job.trust)
        checkpoint = _with_own_hyperparameters(checkpoint, saved)
        pickled = self._pickled_modules(saved)
        is_whole = len(pickled) == 1 and not self.job.weights
        arguments = arguments_for(self.builder.function, saved)
        key = self.builder.key(checkpoint)
        build = partial(deepcopy, pickled[0].eval()) if is_whole else partial(self.build, checkpoint, arguments)
        model = self._warm.pop(key, None)
        module = model.module if model else build()
        inner = restoring.unwrapped(module)
        if lightning.is_module_class(type(inner)):
            validation = Validation(lambda: restoring.unwrapped(build()), saved, checkpoint.path, self.job, is_whole)
            return self._load_lightning(inner, validation, sample, log)
        model = model or self.wrap(module)
        if not is_whole:
            self._restore(model.module, saved)
        if not model.is_examined:
            model.examine(sample(model), log)
        if model.keeps_state:
            model.afresh = build if is_whole else lambda: self._restore(build(), saved)
        elif not is_whole:
            self._keep_warm(key, model)
        return model

    def _keep_warm(self, key: str, model: TorchModel) -> None:
        """Keeps the model for the next checkpoint. If there is no room, it replaces the least recently used one."""
        most_recent = list(self._warm.items())[1 - _WARM_ARCHITECTURES :]
        self._warm = dict(most_recent) | {key: model}

    def _load_lightning(self, module: Any, validation: Validation, sample: SampleInputs, log: Log) -> LightningModel:
        """Returns the model for a LightningModule.

        Its hooks may change anything in the module, so it never serves another checkpoint.
        """
        names = names_that_differ(module, validation.saved)
        model = LightningModel(validation.started(module), self.job, validation)
        model.examine(sample(model), log)
        if names and self.builder and not self.builder.takes_hyperparameters:
            try:
                kind: Any = type(module)
                as_trained = partial(kind, **arguments_for(kind, validation.saved))
                model.require_same_as_trained(replace(validation, build=as_trained), names, sample(model))
            except Exception as error:
                raise other_hyperparameters(names) from error
        return model


def _format_name(checkpoint: CheckpointCopy, saved: Any) -> str:
    version = saved.get("pytorch-lightning_version") if isinstance(saved, dict) else None
    if version:
        return f"Lightning {version}"
    return "PyTorch" if checkpoint.format == "torch" else "PyTorch weights"


class Torch(Backend):
    """The back end for PyTorch's and Lightning's files."""

    def loader(self, job: PredictingJob, base: Path) -> ModelLoader:
        return TorchLoader(job, base)

    def restorer(self, target: Any, job: RestoringJob) -> Restorer:
        def restore(checkpoint: CheckpointCopy, _seed: int) -> str | None:
            module = target if isinstance(target, nn.Module) else target.policy
            saved = load_saved(checkpoint.path, trust=job.trust)
            if lightning.is_module_class(type(module)):
                # These are the hooks of `load_from_checkpoint`.
                module.configure_model()
                for_the_hook = checkpoint_for(module, saved, checkpoint.path, trust=job.trust)
                if for_the_hook:
                    saved = for_the_hook
                    module.on_load_checkpoint(saved)
            restoring.restore(module, saved, job)
            return restoring.digest_of_weights(module)

        return restore

    def average(self, target: CheckpointCopy, others: Iterable[CheckpointCopy], *, trust: bool) -> None:
        averaging.average(target, others, trust=trust)

    def probe(self, attempt: Attempt) -> Probe:
        return ModuleProbe(attempt.model)

    def contents(self, checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> Contents:
        try:
            saved = load_saved(checkpoint.path, trust=job.trust)
        except EvaluationError as error:
            return Contents("PyTorch", [], has_architecture="whole model" in str(error), problem=str(error))
        values, _ = restoring.flatten(saved)
        variables = [
            Port(name, tuple(value.shape), str(value.dtype).removeprefix("torch."))
            for name, value in values.items()
            if isinstance(value, torch.Tensor)
        ]
        return Contents(_format_name(checkpoint, saved), variables, has_architecture=isinstance(saved, nn.Module))


BACKEND = Torch()
