"""What the Trainer's own files say of how it fed and judged the model."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.trainer_settings import read_arguments

# The Trainer reckons this many operations for each token and each weight.
_OPERATIONS_PER_TOKEN_AND_WEIGHT = 6


@dataclass(frozen=True)
class Tuning:
    """How TRL's SFTTrainer turned examples into tokens, and which of those it counted."""

    text_column: str
    max_length: int | None
    keeps_the_end: bool
    counts_the_prompt: bool
    counts_only_the_assistant: bool
    loss_type: str
    weight_of_balance: float | None


@dataclass(frozen=True)
class Training:
    """The Trainer's settings that bear on a score. The defaults stand for settings that are unknown."""

    label_smoothing: float = 0.0
    # The floating-point operations that it counted for each example.
    operations: float = 0.0
    evaluation_batch_size: int | None = None
    # Seq2SeqTrainer counts a short last batch as much as any other.
    weighs_batches_alike: bool = False
    tuning: Tuning | None = None

    @property
    def is_plain_trainer(self) -> bool:
        """Whether the checkpoint is known to come from the Trainer of Transformers, and not from TRL's."""
        return self.evaluation_batch_size is not None and not self.tuning

    def mean_length(self, model: Any) -> float:
        """Returns the mean number of tokens in the examples as the Trainer padded them, or 0 if it is unknown.

        It is too low where an epoch ends in a short batch.
        """
        if not self.operations:
            return 0.0
        return self.operations / _OPERATIONS_PER_TOKEN_AND_WEIGHT / model.num_parameters(exclude_embeddings=True)


def _operations_per_example(folder: Path, arguments: dict[str, Any]) -> float:
    """Returns the operations that the Trainer counted for each example, or 0 if its files do not say."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):
        state = json.loads((folder / "trainer_state.json").read_bytes())
        processes = arguments["distributed_state"].attributes["num_processes"]
        examples_per_step = state["train_batch_size"] * arguments["gradient_accumulation_steps"] * processes
        return state["total_flos"] / (state["global_step"] * examples_per_step)
    return 0.0


def _tuning_of(arguments: dict[str, Any]) -> Tuning | None:
    """Returns the settings of TRL's SFTTrainer, or None if another trainer wrote the arguments."""
    if "dataset_text_field" not in arguments:
        return None
    return Tuning(
        text_column=arguments["dataset_text_field"],
        max_length=arguments.get("max_length", arguments.get("max_seq_length")),
        keeps_the_end=arguments.get("truncation_mode") == "keep_end",
        counts_the_prompt=arguments.get("completion_only_loss") is False,
        counts_only_the_assistant=bool(arguments.get("assistant_only_loss")),
        loss_type=arguments.get("loss_type") or "nll",
        weight_of_balance=arguments.get("router_aux_loss_coef"),
    )


def read_training(folder: Path) -> Training:
    """Returns the Trainer's settings, as far as the checkpoint's folder has them."""
    arguments = {}
    with suppress(OSError, ValueError):
        arguments = read_arguments(sources.locate(folder)).attributes
    return Training(
        label_smoothing=arguments.get("label_smoothing_factor") or 0.0,
        operations=_operations_per_example(folder, arguments),
        evaluation_batch_size=arguments.get("per_device_eval_batch_size"),
        weighs_batches_alike="predict_with_generate" in arguments,
        tuning=_tuning_of(arguments),
    )
