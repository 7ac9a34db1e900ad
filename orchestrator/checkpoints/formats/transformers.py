"""What `save_pretrained` and the Trainer of Transformers write, PEFT's adapters included.

It is a folder, or the same files directly in a run, where `trainer.save_model()` leaves them.
"""

import re
from collections.abc import Collection

from orchestrator.checkpoints.candidate import FOLDER, Candidate
from orchestrator.checkpoints.formats import safetensors
from orchestrator.checkpoints.formats.base import (
    FOR_TRAINING,
    TORCH,
    Format,
    Incomplete,
    Metadata,
    NotACheckpoint,
    as_step,
)
from orchestrator.checkpoints.formats.safetensors import INDEX, read_json
from orchestrator.checkpoints.sources.base import SourcePath

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHTS = (
    *ADAPTERS,
    "model.safetensors",
    f"model.safetensors{INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{INDEX}",
)
STATE = "trainer_state.json"
ARGUMENTS = "training_args.bin"
_MARKER = "checkpoint-is-incomplete.txt"
_BY_THE_TRAINER = re.compile(r"checkpoint-\d+")
# They are copied with the weights, but do not tell one checkpoint from another.
NOT_IDENTIFYING = ("chat_template.jinja", "chat_template.json", ARGUMENTS)
_BESIDE_THE_WEIGHTS = (
    *(CONFIG, ADAPTER_CONFIG, "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
    *NOT_IDENTIFYING,
)
# What FSDP and DeepSpeed save for each process to resume from.
_SHARDED_STATE = re.compile(r"pytorch_model_fsdp.*|(optimizer_\d+|global_step\d+)(/.*)?")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".safetensors")
_EXPORTS = (".h5", ".msgpack", ".ot", ".onnx", ".tflite", ".gguf")
# The Trainer may be writing a large tokeniser, before any file shows that the folder is its own.
_STATELESS_SECONDS = 15.0


def _is_configured(folder: SourcePath) -> bool:
    """Returns whether a folder has a config of Transformers or PEFT. Other trainers use the name config.json too."""
    if (folder / ADAPTER_CONFIG).exists():
        return True
    return (folder / CONFIG).exists() and "model_type" in read_json(folder / CONFIG)


def _weights_of(candidate: Candidate) -> str:
    """Returns the name of a candidate's weights or their index, or the usual name if it has none yet."""
    if candidate.grouping != FOLDER:
        return candidate.name
    names = (f"{candidate.name}/{name}" for name in WEIGHTS)
    return next((name for name in names if candidate.file(name)), f"{candidate.name}/model.safetensors")


def _read_trainer_state(folder: SourcePath) -> tuple[int | None, float | None]:
    """Returns the step and the learning rate from the Trainer's state, or Nones if the folder is not the Trainer's.

    Raises Incomplete if the Trainer has not finished. It writes its state last.
    """
    if (folder / _MARKER).exists():
        raise Incomplete(f"it has {_MARKER}, so the Trainer has not finished it")
    if not (folder / STATE).exists():
        is_from_trainer = _BY_THE_TRAINER.fullmatch(folder.name) and (folder / ARGUMENTS).exists()
        if not is_from_trainer:
            return None, None
    state = read_json(folder / STATE)
    rates = [entry["learning_rate"] for entry in state.get("log_history") or () if "learning_rate" in entry]
    step = as_step(state.get("global_step"))
    rate = float(rates[-1]) if rates else None
    return step, rate


def _refuse_other_weights(folder: SourcePath) -> None:
    """Raises NotACheckpoint if a folder holds its weights in a form that we do not read.

    It is for a folder that the Trainer has finished, and that has no weights under the usual names.
    """
    what: str | None
    for entry in folder.entries():
        if entry.is_folder and _SHARDED_STATE.fullmatch(entry.name):
            what = "only in the shards of DeepSpeed or FSDP"
        elif entry.name.endswith(_OTHER_WEIGHTS) and not FOR_TRAINING.fullmatch(entry.name):
            what = None if safetensors.SHARD.fullmatch(entry.name) else f"in {entry.name}"
        else:
            what = None
        if what:
            raise NotACheckpoint(
                f"{folder.name} holds its weights {what}, which we do not read; have the Trainer save the whole model, "
                "or name the folder in `include` of a `command` or `python` job"
            )


class PlainFolder(Format):
    """A folder of weights without an architecture, as the Trainer and Accelerate save those of any `nn.Module`."""

    name = "torch-folder"
    backend = TORCH

    def claims_folder(self, folder: SourcePath) -> bool:
        marks = (STATE, ARGUMENTS, _MARKER) if _BY_THE_TRAINER.fullmatch(folder.name) else ()
        if not any((folder / name).exists() for name in (*WEIGHTS, *marks)):
            return False
        # A run's own folder has the final weights beside its checkpoints.
        return bool(marks) or not any(_BY_THE_TRAINER.fullmatch(entry.name) for entry in folder.entries())

    def needs(self, name: str) -> bool:
        # The arguments are never read, but their coming shows that the Trainer is at work.
        is_for_training = FOR_TRAINING.fullmatch(name.rpartition("/")[2]) or _SHARDED_STATE.fullmatch(name)
        return name == ARGUMENTS or not is_for_training

    def identifies(self, name: str) -> bool:
        if "/" in name:
            return name.endswith((".safetensors", ".bin"))
        return not name.endswith(_EXPORTS)

    def tells_apart(self, name: str) -> bool:
        return name.endswith((".safetensors", ".bin")) and not name.endswith(ARGUMENTS)

    def _examine_weights(self, directory: SourcePath, candidate: Candidate) -> Metadata:
        """Returns the candidate's metadata. Raises Incomplete unless its weights and the Trainer's state are whole."""
        step = rate = None
        if candidate.grouping == FOLDER:
            step, rate = _read_trainer_state(directory / candidate.name)
        if step is not None and candidate.file(_weights_of(candidate)) is None:
            _refuse_other_weights(directory / candidate.name)
        safetensors.require_whole(directory, candidate, _weights_of(candidate))
        state = candidate.file(f"{candidate.name}/{STATE}")
        # A copy may bring the files in any order, and a resumed run writes over them.
        is_closed = state is not None and all(file.ctime_ns <= state.ctime_ns for file in candidate.essentials)
        return Metadata(self, step, rate, must_settle=not is_closed)

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        is_this_format = candidate.grouping == FOLDER and self.claims_folder(directory / candidate.name)
        return self._examine_weights(directory, candidate) if is_this_format else None

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        safetensors.verify_weights(directory, _weights_of(candidate))

    def seconds_to_settle(self, candidate: Candidate, earlier: Candidate | None) -> float | None:
        state = candidate.file(f"{candidate.name}/{STATE}")
        is_half_rewritten = bool(earlier and state in earlier.files and set(candidate.files) - set(earlier.files))
        is_stateless = state is None and _BY_THE_TRAINER.fullmatch(candidate.name.rpartition("/")[2])
        return _STATELESS_SECONDS if is_stateless or (state and is_half_rewritten) else None


class Transformers(PlainFolder):
    """Weights with the config of a model of Transformers, or of an adapter of PEFT."""

    name = "transformers"
    backend = "orchestrator.backends.torch.transformers.backend"

    def claims_folder(self, folder: SourcePath) -> bool:
        return False  # `PlainFolder` claims the folders of both formats.

    def companions_of(self, name: str, others: Collection[str]) -> list[str]:
        folder, slash, own = name.rpartition("/")
        return [folder + slash + each for each in _BESIDE_THE_WEIGHTS] if own in WEIGHTS else []

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        if candidate.grouping == FOLDER:
            folder = directory / candidate.name
            is_this_format = super().claims_folder(folder)
        else:
            folder = directory / candidate.folder if candidate.folder else directory
            is_this_format = candidate.name.rpartition("/")[2] in WEIGHTS
        if not is_this_format or not _is_configured(folder):
            return None
        for file in candidate.files:
            if file.name.rpartition("/")[2] in _BESIDE_THE_WEIGHTS and file.name.endswith(".json"):
                read_json(directory / file.name)
        return self._examine_weights(directory, candidate)

    def stable_names(self, candidate: Candidate, stem: str) -> dict[str, str]:
        """Makes `stem` a link to the folder, since `from_pretrained` takes a folder."""
        parent = candidate.folder or "."
        folder = candidate.name if candidate.grouping == FOLDER else parent
        return super().stable_names(candidate, stem) | {stem: folder}
