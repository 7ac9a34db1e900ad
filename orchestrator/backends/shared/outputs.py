"""Names a model's outputs, whether it returns one tensor, a list or a dict."""

from typing import Any

from orchestrator.backends.model import Output, choose


def flat(returned: Any) -> list[Any]:
    """Returns a model's outputs as a list, whether it returned one tensor, a sequence or a dict."""
    if isinstance(returned, dict):
        return list(returned.values())
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def outputs_in(returned: Any, layer_names: list[str]) -> list[Output]:
    """Returns the names and positions of the outputs that a model returned, in the order of `flat`.

    `layer_names` is Keras's `output_names`, which lists a dict's outputs in the order of its sorted keys.
    """
    count = len(flat(returned))
    # Outputs that come from one nested model share its name.
    are_names_distinct = len(set(layer_names)) == len(layer_names) == count
    if not isinstance(returned, dict):
        own_names = [name if layer_names.count(name) == 1 else None for name in layer_names]
        if len(own_names) != count:
            own_names = [None] * count
        return [
            Output((name, str(position)) if name else (str(position),), position)
            for position, name in enumerate(own_names)
        ]
    positions = {key: position for position, key in enumerate(sorted(returned))}
    outputs = []
    for key in returned:
        position = positions[key]
        if are_names_distinct and layer_names[position] not in returned:
            outputs.append(Output((key, layer_names[position]), position))
        else:
            outputs.append(Output((key,), position))
    return outputs


def index_of(wanted: str | None, outputs: list[Output], key: str) -> int:
    """Returns the index of the output with that name or number. An error tells the user to set the job's `key`."""
    names = [output.names[0] for output in outputs]
    if wanted is not None and wanted.isdecimal() and wanted not in names and int(wanted) < len(names):
        return int(wanted)
    return names.index(choose("output", wanted, names, key))
