"""What a Keras loss says of its task, read alike from the object and from a stored config."""

from typing import Any

from orchestrator.backends.model import LossHint, Output

_FAMILIES: dict[Any, tuple[str, ...]] = {
    "binary": ("binarycrossentropy", "binaryfocalcrossentropy", "bce", "dice", "tversky"),
    "categorical": (
        *("categoricalcrossentropy", "sparsecategoricalcrossentropy", "categoricalfocalcrossentropy"),
        *("categoricalgeneralizedcrossentropy", "kldivergence", "kld", "kullbackleiblerdivergence"),
    ),
    "hinge": ("hinge", "squaredhinge", "categoricalhinge"),
    "ctc": ("ctc",),
    "regression": (
        *("meansquarederror", "mse", "meanabsoluteerror", "mae", "meanabsolutepercentageerror", "mape"),
        *("meansquaredlogarithmicerror", "msle", "huber", "huberloss", "logcosh", "poisson", "cosinesimilarity"),
    ),
}


def _members(losses: Any) -> Any:
    """Returns the list or dict that holds several losses, or None for a single loss."""
    if isinstance(losses, dict) and losses.get("class_name") == "__tuple__":
        return losses.get("items") or losses["config"]["value"]
    is_several = isinstance(losses, list | tuple) or (isinstance(losses, dict) and "class_name" not in losses)
    return losses if is_several else None


def loss_for(losses: Any, output: Output) -> Any:
    """Returns one output's loss, out of those that a model was compiled with. Returns None if it has none."""
    members = _members(losses)
    if members is None:
        return losses or None
    loss = None
    if isinstance(members, dict):
        loss = next((members[name] for name in output.names if name in members), None)
    elif output.position is not None and output.position < len(members):
        loss = members[output.position]
    return loss if _members(loss) is None else None


def name_and_settings(loss: Any) -> tuple[str, dict[str, Any]]:
    """Returns the name and the settings of a loss that is given as an object, a name or a stored config.

    The name is in lower case and without underscores. It is empty for a loss of the user's own.
    """
    module = "keras"
    settings: dict[str, Any] = {}
    if isinstance(loss, str):
        name = loss
    elif isinstance(loss, dict) and loss["class_name"] == "function":
        name = loss["config"]
    elif isinstance(loss, dict):
        name = loss["class_name"]
        module = loss.get("module") or "keras"
        settings = loss.get("config") or {}
    else:
        name = getattr(loss, "__name__", type(loss).__name__)
        module = getattr(loss, "__module__", None) or ""
        settings = loss.get_config() if hasattr(loss, "get_config") else getattr(loss, "keywords", {})
    if not module.startswith(("keras", "tf_keras")):
        return "", settings
    return str(name).replace("_", "").lower(), settings


def hint_of(loss: Any) -> LossHint:
    """Returns what the loss says of the task."""
    name, settings = name_and_settings(loss)
    family = next((family for family, names in _FAMILIES.items() if name in names), None)
    default = False if family in ("binary", "categorical") else None
    from_logits = True if family == "ctc" else settings.get("from_logits", default)
    class_axis = None
    if family == "categorical":
        axis = settings.get("axis")
        class_axis = axis if isinstance(axis, int) else -1
    ignored = settings.get("ignore_class")
    ignored_class = ignored if isinstance(ignored, int) else None
    return LossHint(family, from_logits, class_axis, ignored_class)
