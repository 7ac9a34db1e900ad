"""What the Trainer's own files say of how it fed and judged the model."""

import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.parsers.pickles import read_inert

# The Trainer reckons this many operations for each token and each weight.
_OPERATIONS_PER_TOKEN_AND_WEIGHT = 6


@dataclass(frozen=True)
class Training:
    """The Trainer's settings that bear on a score. The defaults stand for settings that are unknown."""

    label_smoothing: float = 0.0
    # The floating-point operations that it counted for each example.
    operations: float = 0.0
    evaluation_batch_size: int | None = None

    def mean_length(self, model: Any) -> float:
        """Returns the mean number of tokens in the examples as the Trainer padded them, or 0 if it is unknown.

        It is too low where an epoch ends in a short batch.
        """
        if not self.operations:
            return 0.0
        return self.operations / _OPERATIONS_PER_TOKEN_AND_WEIGHT / model.num_parameters(exclude_embeddings=True)


def _read_arguments(folder: Path) -> dict[str, Any]:
    """Returns the stored TrainingArguments as a dict, without running their pickle. It is empty if that fails."""
    unreadable = OSError, ValueError, StopIteration, AttributeError, zipfile.BadZipFile
    with suppress(*unreadable), zipfile.ZipFile(folder / "training_args.bin") as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        return read_inert(archive.read(name)).attributes
    return {}


def _operations_per_example(folder: Path, arguments: dict[str, Any]) -> float:
    """Returns the operations that the Trainer counted for each example, or 0 if its files do not say."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):
        state = json.loads((folder / "trainer_state.json").read_bytes())
        processes = arguments["distributed_state"].attributes["num_processes"]
        examples_per_step = state["train_batch_size"] * arguments["gradient_accumulation_steps"] * processes
        return state["total_flos"] / (state["global_step"] * examples_per_step)
    return 0.0


def read_training(folder: Path) -> Training:
    """Returns the Trainer's settings, as far as the checkpoint's folder has them."""
    arguments = _read_arguments(folder)
    smoothing = arguments.get("label_smoothing_factor") or 0.0
    return Training(smoothing, _operations_per_example(folder, arguments), arguments.get("per_device_eval_batch_size"))
