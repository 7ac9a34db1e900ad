"""The back end for the folders of Transformers and PEFT."""

import json
from pathlib import Path
from typing import Any

import transformers

from orchestrator.backends.interface import Contents, Log, ModelLoader, SampleInputs
from orchestrator.backends.model import Model
from orchestrator.backends.shared.differences import NO_AVERAGES
from orchestrator.backends.torch import backend
from orchestrator.backends.torch.model import TorchModel
from orchestrator.backends.torch.setup import bound_threads, seed_library
from orchestrator.backends.torch.transformers import adapters, images, loading
from orchestrator.backends.torch.transformers.model import TransformersModel, task_of
from orchestrator.backends.torch.transformers.text import LANGUAGE_TASKS, Tokenisers
from orchestrator.backends.torch.transformers.training import read_training
from orchestrator.checkpoints.formats.transformers import ADAPTER_CONFIG, CONFIG
from orchestrator.config.jobs import ModelJob, PredictingJob
from orchestrator.core.errors import EvaluationError
from orchestrator.protocol.messages import CheckpointCopy

# We say ourselves what does not fit.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# The library imports its parts on first use, and a fork server should have the slow ones.
_PRELOADED = transformers.PreTrainedModel, transformers.AutoConfig, transformers.AutoTokenizer
_ADAPTER_TASKS = {"CAUSAL_LM": "causal", "SEQ_2_SEQ_LM": "pair"}


def _folder_of(checkpoint: CheckpointCopy) -> Path:
    return checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent


class _Loader(backend.TorchLoader):
    """Loads a whole model or an adapter from a checkpoint's folder, with its tokeniser or image processor."""

    def __init__(self, job: PredictingJob, base: Path) -> None:
        super().__init__(job, base)
        self._tokenisers = Tokenisers()
        self._adapters = adapters.Adapters(job, base)

    def _with_processor(self, module: Any, folder: Path) -> TorchModel:
        """Returns the Model for the module, with the folder's tokeniser or image processor, or else its base's."""
        if not backend.is_of_transformers(module):
            return TorchModel(module, self.job)
        load = images.load_processor if module.main_input_name == "pixel_values" else self._tokenisers.load
        processor = load(folder, trust_remote_code=self.job.trust, local_files_only=True)
        if (folder / ADAPTER_CONFIG).exists():
            tokeniser = getattr(processor, "tokeniser", None)
            adapters.set_padding_and_problem_type(module.get_base_model().config, tokeniser, self.job)
            if processor is None:
                place, options = adapters.base_of(folder, self.job, self.base)
                if place:
                    processor = load(place, trust_remote_code=self.job.trust, **options)
        return TransformersModel(module, self.job, self.base, processor, read_training(folder))

    def load(self, checkpoint: CheckpointCopy, sample: SampleInputs, seed: int, log: Log) -> Model:
        bound_threads()
        seed_library(seed)
        folder = _folder_of(checkpoint)
        job = self.job
        built = self.build(checkpoint) if self.builder else None
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        if not is_adapter and built is not None and not isinstance(built, transformers.PreTrainedModel):
            return super().load(checkpoint, sample, seed, log)
        if job.weights:
            raise EvaluationError(NO_AVERAGES)
        if is_adapter:
            if built is None:
                adapters.require_older_base(folder, checkpoint.saved_at, job, self.base)
            module = self._adapters.load(folder, built)
            if module.active_peft_config.is_prompt_learning and module.active_peft_config.task_type == "CAUSAL_LM":
                raise EvaluationError("the adapter adds tokens of its own to a text; score it in a `python` job")
        else:
            module = loading.load_whole(folder, self.builder.modules, built, trust=job.trust)
        model = self._with_processor(module, folder)
        model.examine(sample(model), log)
        return model


class _Transformers(backend.Torch):
    """The back end for the folders that `save_pretrained` writes."""

    def loader(self, job: PredictingJob, base: Path) -> ModelLoader:
        return _Loader(job, base)

    def contents(self, checkpoint: CheckpointCopy, job: ModelJob, base: Path, *, lacks_graph: bool) -> Contents:
        contents = super().contents(checkpoint, job, base, lacks_graph=lacks_graph)
        folder = _folder_of(checkpoint)
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        settings_file = folder / (ADAPTER_CONFIG if is_adapter else CONFIG)
        settings = json.loads(settings_file.read_bytes())
        name = next(iter(settings.get("architectures") or ()), "model")
        if is_adapter:
            contents.format = f"PEFT adapter on {settings.get('base_model_name_or_path')}"
        else:
            contents.format = f"Transformers {name}"
        contents.has_architecture = True
        task = _ADAPTER_TASKS.get(settings.get("task_type")) or task_of(
            name, has_encoder=bool(settings.get("is_encoder_decoder"))
        )
        if task in LANGUAGE_TASKS:
            contents.language_task = task
        elif settings.get("problem_type") == "regression" or len(settings.get("id2label") or ()) == 1:
            contents.usual_keys = {"metrics": ["mae", "rmse"]}
        return contents


BACKEND = _Transformers()
