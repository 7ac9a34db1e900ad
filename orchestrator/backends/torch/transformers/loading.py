"""Loads a whole model from its folder. Transformers would start missing weights at random, with only a warning."""

import json
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers

from orchestrator.backends.shared.differences import Differences
from orchestrator.backends.torch.files import TRUST_ADVICE
from orchestrator.checkpoints.formats.transformers import CONFIG
from orchestrator.core.errors import EvaluationError, describe

# Older versions stored these for every head, although such a head computes nothing from them.
_NEVER_READ = re.compile(r"(^|\.)(pooler\.dense\.(weight|bias)|position_ids)$")


def _names_code(settings: Any) -> bool:
    """Returns whether the settings name code to fetch.

    A way of computing attention may be named by its repository, from which it is then fetched.
    """
    if not isinstance(settings, dict):
        return False
    return any(
        ("_implementation" in key and "/" in str(value)) or _names_code(value) for key, value in settings.items()
    )


def read_config(place: Path | str, *, trust: bool, **options: Any) -> Any:
    """Returns a model's config. Raises EvaluationError if it names code to run, unless `trust` is set."""
    settings = transformers.PretrainedConfig.get_config_dict(place, **options)[0]
    is_remote = "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING
    if not trust and (is_remote or _names_code(settings)):
        raise EvaluationError(f"its {CONFIG} names code to run; {TRUST_ADVICE}")
    return transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust, **options)


def load_pretrained(kind: Any, place: Path | str, **options: Any) -> tuple[Any, Differences]:
    """Returns the model in float32 and in inference mode, and how the stored weights differ from its own."""
    model, report = kind.from_pretrained(
        place, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    unexpected = sorted(name for name in report["unexpected_keys"] if not _NEVER_READ.search(name))
    differences = Differences(sorted(report["missing_keys"]), unexpected)
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        differences.compare_shapes(name, stored, wanted)
    return model.eval(), differences


def _class_of(folder: Path, config: Any, modules: list[ModuleType], *, trust: bool) -> Any:
    """Returns the class that the config names, from the job's `imports`, Transformers, or the folder's own code."""
    name = next(iter(config.architectures or ()), "")
    for module in (*modules, transformers):
        kind = getattr(module, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    own_code = json.loads((folder / CONFIG).read_bytes()).get("auto_map", {})
    auto_class = next((auto for auto, code in own_code.items() if str(code).endswith(f".{name}")), None)
    if auto_class:
        if not trust:
            raise EvaluationError(f"its {CONFIG} names code to run; {TRUST_ADVICE}")
        return getattr(transformers, auto_class)
    raise EvaluationError(
        f"its architecture, {name!r}, is none of Transformers'; name the file that defines it in `imports`"
    )


def load_whole(folder: Path, modules: list[ModuleType], built: Any, *, trust: bool) -> Any:
    """Returns the folder's model with its weights. Raises EvaluationError unless they fit exactly.

    `built` is what the job's `model` returned, if it has one. Its weights go through Transformers too, since only the
    library knows which names it has changed.
    """
    try:
        if built is None:
            config = read_config(folder, trust=trust)
            kind = _class_of(folder, config, modules, trust=trust)
        else:
            config = built.config
            kind = type(built)
        remote = {"trust_remote_code": True} if kind.__name__.startswith("Auto") else {}
        model, differences = load_pretrained(kind, folder, config=config, local_files_only=True, **remote)
    except (OSError, ValueError, RuntimeError) as error:
        raise EvaluationError(f"Transformers cannot load it: {describe(error)}") from error
    differences.check()
    if built is None:
        return model
    # It may differ from its class in what has no weights, such as an activation.
    try:
        built.float().load_state_dict(model.state_dict())
    except RuntimeError as error:
        raise EvaluationError(f"the checkpoint does not fit the model: {describe(error)}") from error
    return built.eval()
