"""What the Trainer's own files say of how it fed and judged the model."""

import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.parsers.pickles import read_inert

# The Trainer reckons this many operations for each token and each weight.
_OPERATIONS = 6


@dataclass(frozen=True)
class Training:
    label_smoothing: float = 0.0
    # Its operations on each example, if they are known.
    operations: float = 0.0
    evaluation_batch_size: int | None = None

    def mean_length(self, model: Any) -> float:
        """Of the examples as it padded them, in tokens. It is too low where an epoch ends in a short batch."""
        return self.operations and self.operations / _OPERATIONS / model.num_parameters(exclude_embeddings=True)


def _arguments(folder: Path) -> dict[str, Any]:
    unreadable = OSError, ValueError, StopIteration, AttributeError, zipfile.BadZipFile
    with suppress(*unreadable), zipfile.ZipFile(folder / "training_args.bin") as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        return read_inert(archive.read(name)).attributes
    return {}


def _operations(folder: Path, arguments: dict[str, Any]) -> float:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):
        state = json.loads((folder / "trainer_state.json").read_bytes())
        processes = arguments["distributed_state"].attributes["num_processes"]
        in_a_step = state["train_batch_size"] * arguments["gradient_accumulation_steps"] * processes
        return state["total_flos"] / (state["global_step"] * in_a_step)
    return 0.0


def read_training(folder: Path) -> Training:
    arguments = _arguments(folder)
    smoothing = arguments.get("label_smoothing_factor") or 0.0
    return Training(smoothing, _operations(folder, arguments), arguments.get("per_device_eval_batch_size"))
