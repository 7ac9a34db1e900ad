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
    """A way of computing attention may be named by its repository, from which it is then fetched."""
    if not isinstance(settings, dict):
        return False
    return any(
        ("_implementation" in key and "/" in str(value)) or _names_code(value) for key, value in settings.items()
    )


def read_config(place: Path | str, *, trust: bool, **options: Any) -> Any:
    settings = transformers.PretrainedConfig.get_config_dict(place, **options)[0]
    is_remote = "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING
    if not trust and (is_remote or _names_code(settings)):
        raise EvaluationError(f"its {CONFIG} names code to run; {TRUST_ADVICE}")
    return transformers.AutoConfig.from_pretrained(place, trust_remote_code=trust, **options)


def load_pretrained(kind: Any, place: Path | str, **options: Any) -> tuple[Any, Differences]:
    model, report = kind.from_pretrained(
        place, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    unexpected = sorted(name for name in report["unexpected_keys"] if not _NEVER_READ.search(name))
    differences = Differences(sorted(report["missing_keys"]), unexpected)
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        differences.compare_shapes(name, stored, wanted)
    return model.eval(), differences


def _class_of(folder: Path, config: Any, modules: list[ModuleType], *, trust: bool) -> Any:
    name = next(iter(config.architectures or ()), "")
    for home in (*modules, transformers):
        if isinstance(kind := getattr(home, name, None), type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    own_code = json.loads((folder / CONFIG).read_bytes()).get("auto_map", {})
    if automatic := next((auto for auto, code in own_code.items() if str(code).endswith(f".{name}")), None):
        if not trust:
            raise EvaluationError(f"its {CONFIG} names code to run; {TRUST_ADVICE}")
        return getattr(transformers, automatic)
    raise EvaluationError(
        f"its architecture, {name!r}, is none of Transformers'; name the file that defines it in `imports`"
    )


def load_whole(folder: Path, modules: list[ModuleType], built: Any, *, trust: bool) -> Any:
    """`built` is what the job's `model` gave, if it has one. Only the library knows which names it has changed."""
    try:
        config = built.config if built is not None else read_config(folder, trust=trust)
        kind = type(built) if built is not None else _class_of(folder, config, modules, trust=trust)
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
