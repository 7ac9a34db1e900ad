"""Names a model's outputs, whether it returns one tensor, a list or a dict."""

from typing import Any

from orchestrator.backends.model import Output, choose


def flat(returned: Any) -> list[Any]:
    if isinstance(returned, dict):
        return list(returned.values())
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def outputs_in(returned: Any, layer_names: list[str]) -> list[Output]:
    """In the order of `flat`. `layer_names` is Keras's `output_names`, in which a dict goes by its sorted keys."""
    count = len(flat(returned))
    # Outputs that come from one nested model share its name.
    is_telling = len(set(layer_names)) == len(layer_names) == count
    if not isinstance(returned, dict):
        return [Output((layer_names[at], str(at)) if is_telling else (str(at),), at) for at in range(count)]
    positions = {key: at for at, key in enumerate(sorted(returned))}
    others = {key: layer_names[at] for key, at in positions.items() if is_telling and layer_names[at] not in returned}
    return [Output((key, others[key]) if key in others else (key,), positions[key]) for key in returned]


def index_of(wanted: str | None, outputs: list[Output], key: str) -> int:
    names = [output.names[0] for output in outputs]
    if wanted is not None and wanted.isdecimal() and wanted not in names and int(wanted) < len(names):
        return int(wanted)
    return names.index(choose("output", wanted, names, key))
