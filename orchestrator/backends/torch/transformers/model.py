"""A model of Transformers, whose config says what its inputs and outputs are."""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from orchestrator.backends.interface import Log
from orchestrator.backends.model import Ending, LossHint, Output, Prediction, TokenCounts
from orchestrator.backends.shared.preparing import Answer, Preparer, Question
from orchestrator.backends.torch.model import TorchModel
from orchestrator.backends.torch.transformers.images import ImagePreparer
from orchestrator.backends.torch.transformers.language import CausalPreparer, PairPreparer
from orchestrator.backends.torch.transformers.text import (
    COUNTED,
    FIRST_IS_LABELLED,
    LANGUAGE_TASKS,
    PADDED_BY_US,
    TOKENISED,
    SavedTokeniser,
    Task,
    TextPreparer,
)
from orchestrator.backends.torch.transformers.training import Training
from orchestrator.backends.torch.transformers.writing import Writer
from orchestrator.config.jobs import DatasetJob, PredictingJob
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.runtime.arrays import dense
from orchestrator.runtime.labels import PADDING_LABEL

_BATCH_SIZE = 32
_LABEL_NAMES = ("label", "labels", "ner_tags", "tags")
# A tokeniser without a limit has a huge one.
_NO_LIMIT = 10**8


def task_of(name: str, *, has_encoder: bool) -> Task | None:
    """Returns the task of a model with that class name, or None if it is not one of the tasks on text."""
    if has_encoder and name.endswith(("ForConditionalGeneration", "MTModel", "EncoderDecoderModel", "ForSeq2SeqLM")):
        return "pair"
    if name.endswith("ForMaskedLM"):
        return "masked"
    if name.endswith(("ForCausalLM", "LMHeadModel")):
        return "causal"
    if "TokenClassification" in name:
        return "token"
    if "SequenceClassification" in name:
        return "sequence"
    return None


class TransformersModel(TorchModel):
    """A model of Transformers, or an adapter on one, with the preparer that turns text or images into its inputs."""

    batches_to_try = 1

    def __init__(
        self, module: Any, job: PredictingJob, base: Path, processor: Any, training: Training | None = None
    ) -> None:
        """`processor` is the image processor, or a SavedTokeniser."""
        super().__init__(module, job)
        self._network: Any = self.module.get_base_model() if hasattr(self.module, "get_base_model") else self.module
        config = self._config = self._network.config
        has_encoder = config.is_encoder_decoder and self._network.main_input_name == "input_ids"
        tasks = (task_of(kind.__name__, has_encoder=has_encoder) for kind in type(self._network).__mro__)
        self._task = next(filter(None, tasks), None)
        self._is_language = self._task in LANGUAGE_TASKS
        self.writes_text = self._task in ("causal", "pair")
        self._reads_images = self._network.main_input_name == "pixel_values"
        self._training = training or Training()
        self._parameters = inspect.signature(self._network.forward).parameters
        label_names = ("labels",) if self._is_language else _LABEL_NAMES
        self._logits = Output(("logits", *label_names))
        self.outputs = [self._logits]
        self.inputs = []
        if self._task != "causal" and config.num_labels > 1 and "Classification" in type(self._network).__name__:
            self.classes = [config.id2label[index] for index in range(config.num_labels)]
        self.are_classes_guessed = hasattr(self.module, "peft_config")
        self.preparer = self._make_preparer(base, processor)

    def _make_preparer(self, base: Path, processor: Any) -> Preparer:
        config = self._config
        common: dict[str, Any] = {"label": getattr(self.job, "label", None), "batch_size": _BATCH_SIZE}
        if self.job.wants_loss and self._task in ("token", *LANGUAGE_TASKS):
            # Their loss is a mean over each batch's tokens, so it is the Trainer's only in the Trainer's batches.
            common["batch_size"] = self._training.evaluation_batch_size or _BATCH_SIZE
        if self._reads_images:
            settings = processor.to_json_string() if processor else None
            is_grey = getattr(config, "num_channels", 3) == 1
            return ImagePreparer(**common, settings=settings, processor=processor, base=base, is_grey=is_grey)
        if self._task is None:
            return Preparer(**common)
        return self._make_text_preparer(self._task, processor or SavedTokeniser(), common)

    def _longest_possible(self, tokeniser: Any) -> int:
        """Returns the most tokens that both the tokeniser and the model's positions allow."""
        limit = getattr(tokeniser, "model_max_length", _NO_LIMIT)
        positions = getattr(self._config, "max_position_embeddings", None) or _NO_LIMIT
        # Some models count their positions from after the padding's id.
        embeddings = getattr(self._network.base_model, "embeddings", None)
        padding_id = getattr(embeddings, "padding_idx", None)
        if padding_id is not None:
            positions -= padding_id + 1
        return min(limit, positions) if positions > 0 else limit

    def _make_text_preparer(self, task: Task, saved: SavedTokeniser, common: dict[str, Any]) -> TextPreparer:
        possible = self._longest_possible(saved.tokeniser)
        max_length = getattr(self.job, "max_length", None)
        tuning = self._training.tuning if task == "causal" else None
        uses_saved_cut = not (max_length or tuning) and saved.cut is not None and saved.cut < possible
        if max_length:
            longest = max_length
        elif tuning:
            # TRL cuts by its own setting, whatever the tokeniser's limit. Learnt positions have an end, though.
            longest = tuning.max_length or possible
            if not getattr(self._config, "rope_parameters", None):
                longest = min(longest, self._longest_possible(None))
        else:
            longest = saved.cut if uses_saved_cut and saved.cut and task != "pair" else possible
        padding, side, padded_to = self._choose_padding(saved)
        names = [*TOKENISED, *self._parameters]
        if task == "causal":
            names += COUNTED
        kind: Any = TextPreparer
        is_cut_in_doubt = uses_saved_cut and task != "pair" and self._training.mean_length(self._network) > longest + 1
        if task == "causal":
            kind = partial(
                CausalPreparer,
                tuning=tuning,
                needs_labels=self._needs_labels,
                ignores_padding_token=self._training.is_plain_trainer,
            )
        elif task == "pair":
            kind = partial(PairPreparer, saved_cut=saved.cut, are_sources_in_doubt=uses_saved_cut)
        return kind(
            **common,
            task=task,
            digest=saved.digest,
            tokeniser=saved.tokeniser,
            longest=longest if longest < _NO_LIMIT / 2 else None,
            is_cut_in_doubt=is_cut_in_doubt,
            padding=padding,
            side=side,
            padded_to=padded_to,
            input_names=tuple(name for name in dict.fromkeys(names) if name != "labels"),
            outputs_per_token=self._config.get_text_config().vocab_size if self._is_language else 1,
        )

    @property
    def _needs_labels(self) -> bool:
        """Whether the job scores the model on the right tokens, and not only by what it writes."""
        return not isinstance(self.job, DatasetJob) or not all(entry.reads_answers for entry in self.job.metric_entries)

    @property
    def _trainer_counts_the_first_token(self) -> bool:
        """Whether the Trainer divides the loss by a count that includes first tokens, as it does for GPT-2."""
        takes_a_count = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        is_known_to_shift = LOSS_MAPPING.get(getattr(self._network, "loss_type", "")) is ForCausalLMLoss
        return (
            self._training.is_plain_trainer
            and getattr(self._network, "accepts_loss_kwargs", takes_a_count)
            and not is_known_to_shift
        )

    def _padding_matters(self, padding: int, side: str) -> bool:
        """Returns whether padding changes the model's output, by trying a short text with and without it."""
        text = [token for token in range(1, 5) if token != padding]
        ids = np.array([text + [padding] * 3 if side == "right" else [padding] * 3 + text])
        is_text = ids != padding
        try:
            with torch.no_grad():
                alone = self.call(self.stage({"input_ids": np.array([text])})).logits
                padded = self.call(self.stage({"input_ids": ids, "attention_mask": is_text.astype(int)})).logits
        except Exception:  # Some models need more than ids.
            return False
        if self._task != "sequence":
            padded = padded[:, is_text[0]]
        return not torch.allclose(alone, padded, rtol=1e-3, atol=1e-5, equal_nan=True)

    def _choose_padding(self, saved: SavedTokeniser) -> tuple[int | None, str, int]:
        """Returns the padding's id, its side and the least length to pad to.

        No text's score may depend on the others in its batch, so the id is None where padding would change it.
        """
        padding = getattr(self._config, "pad_token_id", None)
        # XLNet reads its answer at the last position. For any other, padding on the left would move the text.
        side = "left" if self._config.model_type == "xlnet" else "right"
        if self._task in ("causal", "pair") or (padding is None and self._task == "sequence"):
            return padding, side, 1
        padding = padding or 0
        if saved.padded_to and self._padding_matters(padding, saved.tokeniser.padding_side):
            return padding, saved.tokeniser.padding_side, saved.padded_to
        if self._padding_matters(padding, side):
            return None, side, 1
        return padding, side, 1

    def examine(self, x: Any, log: Log) -> None:
        self.is_examined = True

    def stage(self, x: Any) -> list[Any]:
        """Returns no positional arguments, the keyword arguments, a mask of the text if we padded it, and a mark."""
        given = x if isinstance(x, dict) else {self._network.main_input_name: x}
        # A tokeniser may give what its model has no use for.
        options = {name: self.as_tensor(dense(each)) for name, each in given.items() if name in self._parameters}
        options = {name: each.long() if name in (*TOKENISED, "labels") else each for name, each in options.items()}
        text_in_our_padding = None
        if np.all(given.get(PADDED_BY_US, False)):
            text_in_our_padding = torch.tensor(given["attention_mask"]).bool()
        return [(), options, text_in_our_padding, given.get(FIRST_IS_LABELLED, False)]

    def call(self, staged: list[Any], **more: Any) -> Any:
        """Calls the model on a staged batch. With `is_plain`, each text that we padded is run again on its own."""
        no_cache = {"use_cache": False} if "use_cache" in self._parameters else {}
        options, text_in_our_padding = staged[1:3]
        returned = self.module(**(options | no_cache | more), return_dict=True)
        if self.is_plain and text_in_our_padding is not None:
            for row, is_text in enumerate(text_in_our_padding):
                if is_text.any() and not is_text.all():
                    unpadded = {name: each[row, is_text][None] for name, each in options.items()}
                    alone = self.call([(), unpadded, None])
                    place = row if self._task == "sequence" else (row, is_text)
                    returned.logits[place] = alone.logits[0]
        return returned

    def named_outputs(self, returned: Any) -> list[Output]:
        return [self._logits if each.names[0] == "logits" else each for each in super().named_outputs(returned)]

    def stage_targets(self, staged: list[Any], y: Any, weights: Any) -> Any:
        if y is None:
            raise EvaluationError("the model's own `loss` needs labels; set `label`")
        labels = dense(self.part_for(self._logits, y), PADDING_LABEL)
        labelling = self.labelling(self._logits)
        if self._task == "causal":
            labels = np.pad(labels[:, :-1], [(0, 0), (1, 0)], constant_values=PADDING_LABEL)  # It shifts them itself.
            if self._trainer_counts_the_first_token:
                labels[:, 0] = np.where(staged[3], 0, PADDING_LABEL)
        elif self._is_language:
            labels = labels.astype(int)
        elif self.loss_hint(self._logits).family == "categorical":
            counted = ~labelling.is_ignored(labels)
            labels = np.where(counted, labelling.class_numbers(labels, counted, self._config.num_labels), PADDING_LABEL)
        else:
            labels = labels.astype(float)
        return self.labels_for_own_loss(labels, weights)

    def run(self, staged: list[Any]) -> Prediction:
        return super().run(staged) if self.gives_outputs else Prediction()

    def answers(self, questions: Sequence[Question], room: int) -> Iterator[dict[int, Answer]]:
        assert isinstance(self.preparer, TextPreparer) and isinstance(self.job, DatasetJob)
        turn_ends = sorted({question.end for question in questions if question.end is not None})
        writer = Writer(
            self.module, self._network, self.preparer.tokeniser, self.job.generate, self.job.batch_size, turn_ends
        )
        return writer.answers(questions, room)

    def _by_example(self, logits: Any, targets: Any, loss: float) -> tuple[np.ndarray, TokenCounts]:
        """Shares a batch's loss out among its examples, and returns their means over their tokens, with the counts."""
        counts = (targets != PADDING_LABEL).sum(1).numpy()
        if self._task == "causal":
            logits, targets = logits[:, :-1], targets[:, 1:]
        counted = targets != PADDING_LABEL
        entropies = torch.zeros(targets.shape, dtype=torch.float64)
        of_tokens = torch.nn.functional.cross_entropy(
            logits[counted], targets[counted], reduction="none", label_smoothing=self._training.label_smoothing
        ).double()
        # Whatever else the model's own loss has, such as a router's term, is spread evenly.
        entropies[counted] = of_tokens + (loss - of_tokens.mean())
        tuning = self._training.tuning
        batch_size = getattr(self.job, "batch_size", None) or self._training.evaluation_batch_size or _BATCH_SIZE
        drops_empty = bool(tuning and tuning.max_length)
        tokens = TokenCounts(counts, batch_size, drops_empty, self._training.weighs_batches_alike)
        return entropies.sum(1).numpy() / np.maximum(counts, 1), tokens

    def run_with_loss(self, staged: list[Any], targets: Any) -> Prediction:
        if self._training.tuning and self._training.tuning.loss_type == "dft":
            raise JobError("the trainer's `loss_type` is dft, which we do not compute; use `perplexity` in `metrics`")
        # TRL adds the term that balances a mixture of experts, whatever the model's config says.
        tuning = self._training.tuning
        config = self._config.get_text_config()
        routers = {"output_router_logits": True} if tuning and hasattr(config, "output_router_logits") else {}
        with torch.no_grad():
            returned = dict(self.call(staged, labels=targets, **routers))
        loss = float(returned.pop("loss"))
        balance = float(returned.pop("aux_loss", 0))
        if tuning and tuning.weight_of_balance is not None:
            loss += (tuning.weight_of_balance - getattr(config, "router_aux_loss_coef", 0)) * balance
        if self._training.label_smoothing and self.loss_hint(self._logits).family == "categorical":
            from transformers.trainer_pt_utils import LabelSmoother

            smoother = LabelSmoother(self._training.label_smoothing)
            loss = float(smoother(returned, targets, shift_labels=self._task == "causal"))
        prediction = self.prediction(returned) if self.gives_outputs else Prediction()
        prediction.losses[""] = loss
        if self._is_language:
            prediction.example_losses, prediction.tokens = self._by_example(returned["logits"], targets, loss)
        return prediction

    def ending(self, key: str) -> Ending:
        return "linear" if self.scored(key) == self._logits else None

    def loss_hint(self, output: Output) -> LossHint:
        problem = getattr(self._config, "problem_type", None)
        if output != self._logits or not (self._task or self._reads_images):
            return LossHint()
        if self._is_language:
            return LossHint("categorical", from_logits=True, class_axis=-1)
        if problem == "regression" or (problem is None and self._config.num_labels == 1):
            return LossHint("regression")
        if problem == "multi_label_classification":
            return LossHint("binary", from_logits=True, class_axis=-1)
        return LossHint("categorical", from_logits=True, class_axis=-1)

    @property
    def scales_its_inputs(self) -> bool:
        return True
