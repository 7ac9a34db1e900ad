"""Puts a PEFT adapter on its base. One that failed to load would give the base's own plausible score."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import nn

from orchestrator.backends.shared.differences import Differences
from orchestrator.backends.torch.files import TRUST_ADVICE, load_saved
from orchestrator.backends.torch.transformers.loading import load_pretrained, read_config
from orchestrator.checkpoints.formats.transformers import ADAPTER_CONFIG
from orchestrator.config.jobs import ModelJob
from orchestrator.config.versions import stamp
from orchestrator.core.errors import EvaluationError, JobError, describe, missing_extra
from orchestrator.core.paths import absolute

_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}
_HEAD = re.compile(r"base_model\.(model\.)?(classifier|score)(\.out_proj)?\.weight")
# An adapter's weights are named with one of these prefixes. Those that add a prompt have the shorter one.
_PREFIXES = ("base_model.model.", "base_model.")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# Files that are copied or checked out together get nearly the same time, in any order.
_SLACK_SECONDS = 1
_PROBLEMS = {"multilabel": "multi_label_classification", "regression": "regression"}


def base_of(folder: Path, job: ModelJob, base: Path) -> tuple[Path | str, dict[str, Any]]:
    """Returns the folder or the name of the adapter's base model, and the options for loading it.

    Only a name that the job itself gives is ever downloaded.
    """
    settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    own_name = settings.get("base_model_name_or_path") or ""
    name = job.base_model or own_name
    if name and absolute(name, base).is_dir():
        return absolute(name, base), {"local_files_only": True}
    revision = settings.get("revision") if name == own_name else None
    return name, {"local_files_only": not job.base_model, "revision": revision or "main"}


def require_older_base(folder: Path, saved_at: float | None, job: ModelJob, base: Path) -> None:
    """Raises JobError if the base model's weights were written after the adapter, unless the job names the base.

    An adapter names its base only by a path, where there may since be another model of the same shape.
    """
    place, _ = base_of(folder, job, base)
    if job.base_model or saved_at is None or not isinstance(place, Path):
        return
    weights = (path for pattern in _WEIGHTS for path in place.glob(pattern))
    if any(path.stat().st_mtime > saved_at + _SLACK_SECONDS for path in weights):
        raise JobError(
            f"the adapter's base in {place} was written after the adapter, so it may be another model; "
            "set `base_model` to the folder of the one that it was trained on, even if that is the same"
        )


def set_padding_and_problem_type(config: Any, tokeniser: Any, job: ModelJob) -> None:
    """Sets the padding id and the problem type in the base model's config.

    Trainers set these on the base as they load it, and an adapter stores neither.
    """
    if tokeniser is not None and tokeniser.pad_token_id is not None:
        config.pad_token_id = tokeniser.pad_token_id
    task = str(getattr(job, "task", None))
    if task in _PROBLEMS:
        config.problem_type = _PROBLEMS[task]


def _embeddings_of(network: Any) -> Any:
    """Returns the layer that embeds the network's tokens, or None."""
    with suppress(NotImplementedError):
        embeddings = network.get_input_embeddings()
        if isinstance(embeddings, nn.Embedding):
            return embeddings
    return None


def _make_room_for_added_tokens(network: Any, stored: dict[str, Any]) -> None:
    """Resizes the network's token embeddings to those that the adapter stores, if it stores any."""
    embeddings = _embeddings_of(network)
    for name, layer in network.named_modules():
        if layer is not embeddings:
            continue
        keys = {f"{prefix}{name}.{part}weight" for prefix in _PREFIXES for part in ("", "base_layer.")}
        for key in stored.keys() & keys:
            if len(stored[key]) != embeddings.num_embeddings:
                network.resize_token_embeddings(len(stored[key]), mean_resizing=False)


def _make_room_for_trained_tokens(network: Any, settings: Any, stored: dict[str, Any]) -> None:
    """Grows the embeddings for new tokens of which the adapter stores only the rows, as TRL's new templates have."""
    trained = getattr(settings, "trainable_token_indices", None)
    if not trained:
        return
    lists = list(trained.values()) if isinstance(trained, dict) else [trained]
    new = set(range(network.get_input_embeddings().weight.shape[0], max(map(max, lists)) + 1))
    if not new:
        return
    head = network.get_output_embeddings()
    has_own_head = head is not None and head.weight is not network.get_input_embeddings().weight
    is_head_stored = len(lists) > 1 or any(name.endswith("lm_head.weight") for name in stored)
    if not all(new <= set(each) for each in lists) or (has_own_head and not is_head_stored):
        raise EvaluationError(
            "the adapter has new tokens, but not all their weights; save it with save_embedding_layers=True"
        )
    network.resize_token_embeddings(max(new) + 1, mean_resizing=False)


def _class_of_base(settings: Any, config: Any) -> Any:
    """Returns the class that has the head which the adapter was trained with."""
    name = _CLASSES.get(settings.task_type)
    if not name:
        name = (settings.auto_mapping or {}).get("base_model_class")
    if not name:
        name = next(iter(config.architectures or ()), "")
    kind = getattr(transformers, str(name), None)
    if kind is None:
        raise EvaluationError("the adapter does not say which head it was trained with; have `model` return its base")
    return kind


def _load_base(
    folder: Path, settings: Any, stored: dict[str, Any], job: ModelJob, base: Path
) -> tuple[Any, Differences]:
    """Returns the adapter's base model, and how the base's stored weights differ from that model's."""
    place, options = base_of(folder, job, base)
    try:
        config = read_config(place, trust=job.trust, **options)
    except (OSError, ValueError) as error:
        raise JobError(
            f"the adapter sits on {str(place)!r}, which is not to be had here; set `base_model` to that model's "
            f"folder, or to its name on the Hub: {describe(error, 200)}"
        ) from None
    kind = _class_of_base(settings, config)
    # An adapter stores its head, but not how many classes that has.
    heads = [len(tensor) for key, tensor in stored.items() if _HEAD.fullmatch(key)]
    if heads and heads[0] != config.num_labels:
        config.num_labels = heads[0]
    remote = {"trust_remote_code": job.trust} if kind.__name__.startswith("Auto") else {}
    return load_pretrained(kind, place, config=config, **options, **remote)


def _require_fit(
    stored: dict[str, Any], needed: dict[str, Any], possible: dict[str, Any], lacking: Differences
) -> None:
    """Raises EvaluationError unless the adapter stores all the needed weights, and only possible ones.

    `lacking` is how the base differs. Its other heads are not used, and whatever it lacks must come with the adapter.
    """
    absent = [*lacking.missing, *(text.partition(" ")[0] for text in lacking.reshaped)]
    not_brought = (name for name in absent if stored.keys().isdisjoint(prefix + name for prefix in _PREFIXES))
    missing = {*needed, *(_PREFIXES[0] + name for name in not_brought)} - stored.keys()
    differences = Differences(missing=sorted(missing), unexpected=sorted(stored.keys() - possible.keys()))
    for name in stored.keys() & possible.keys():
        differences.compare_shapes(name, stored[name].shape, possible[name].shape)
    differences.check("; check `base_model`")


def _leaves_its_base_alone(settings: Any, stored: dict[str, Any]) -> bool:
    """Returns whether an adapter is plain LoRA, which can be taken off without a trace."""
    is_plain = getattr(settings, "init_lora_weights", None) in (True, False, "gaussian")
    is_added = all(".lora_" in name for name in stored)
    return is_plain and is_added and not getattr(settings, "layer_replication", None)


class _Warm(NamedTuple):
    """The last adapter on its base."""

    # These tell whether another adapter has the same base, and whether it also has the same form.
    base_key: object
    form: object
    model: Any
    lacking: Differences
    is_removable: bool


class Adapters:
    """Puts each checkpoint's adapter on its base. A language model's base is kept for the next."""

    def __init__(self, job: ModelJob, base: Path) -> None:
        self._job = job
        self._base = base
        self._warm: _Warm | None = None

    def _base_key(self, folder: Path, settings: Any) -> object:
        place, options = base_of(folder, self._job, self._base)
        stamps = [stamp(path) for path in sorted(place.iterdir())] if isinstance(place, Path) else []
        return place, options, stamps, settings.task_type

    def _network(self, folder: Path, settings: Any, stored: dict[str, Any], form: object) -> tuple[Any, Differences]:
        """Returns the last adapter if it has this form, or else the base alone, and how the base's weights differ."""
        warm, self._warm = self._warm, None
        if warm and warm.base_key == self._base_key(folder, settings):
            if warm.form == form:
                return warm.model, warm.lacking
            if warm.is_removable:
                return warm.model.unload(), warm.lacking
        # Two bases must not be in memory at once.
        del warm
        return _load_base(folder, settings, stored, self._job, self._base)

    def load(self, folder: Path, built: Any) -> Any:
        """Returns the base model with the adapter on it. `built` is the base, if the job's `model` gives it."""
        try:
            import peft
        except ModuleNotFoundError:
            raise JobError(missing_extra("transformers", "peft", "an adapter")) from None
        job = self._job
        settings = peft.PeftConfig.from_pretrained(str(folder))
        stored = load_saved(folder, trust=job.trust)
        if getattr(settings, "megatron_config", None) and not job.trust:
            raise EvaluationError(f"its {ADAPTER_CONFIG} names a module to import; {TRUST_ADVICE}")
        form = settings.to_dict(), {name: tensor.shape for name, tensor in stored.items()}
        network, lacking = self._network(folder, settings, stored, form) if built is None else (built, Differences())
        settings.inference_mode = True
        is_wrapped = isinstance(network, peft.PeftModel)
        has_tokens = _embeddings_of(network) is not None or is_wrapped
        _make_room_for_added_tokens(network, stored)
        if not is_wrapped:
            _make_room_for_trained_tokens(network, settings, stored)
        try:
            model = network if is_wrapped else peft.get_peft_model(network, settings)
        except (ValueError, TypeError, RuntimeError) as error:
            raise EvaluationError(
                f"the adapter does not fit its base; check `base_model`: {describe(error)}"
            ) from error
        needed = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        possible = peft.get_peft_model_state_dict(model, save_embedding_layers=has_tokens) | needed
        _require_fit(stored, needed, possible, lacking)
        peft.set_peft_model_state_dict(model, dict(stored))
        # A classifier's config is changed for each adapter, so its base is not kept.
        if built is None and settings.task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM"):
            is_removable = _leaves_its_base_alone(settings, stored)
            self._warm = _Warm(self._base_key(folder, settings), form, model, lacking, is_removable)
        return model.eval()
