"""Restores a `tf.train.Checkpoint` into an object, by walking the two object graphs side by side.

TensorFlow's own checks either pass a renamed layer or reject good files, and neither reports a layer
that only the checkpoint has.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from orchestrator.backends.keras import internals, layers, pairing
from orchestrator.backends.shared.differences import NO_AVERAGES, TRAINING_STATE, Differences
from orchestrator.backends.tensorflow.stored_variables import StoredVariables
from orchestrator.core.errors import EvaluationError, short_list

_LAYER_WEIGHTS = {"kernel", "_kernel", "embeddings", "_embeddings", "gamma"}
_SEARCH_DEPTH = 3
_UNSAVED = " (which tf.train.Checkpoint cannot reach, as in a list under Keras 3; save a .weights.h5 file)"
_KERAS_2_ADVICE = ". Keras 2 wrote it, so build the model with tf_keras (the `keras2` extra)"


@dataclass
class Match:
    node: int
    differences: Differences = field(default_factory=Differences)
    variables: list[tuple[Any, int]] = field(default_factory=list)
    # Lookup tables and the like, which only TensorFlow can restore.
    has_other_state: bool = False


def _children(stored: StoredVariables, node: int) -> dict[str, int]:
    return {child.local_name: child.node_id for child in stored.objects[node].children}


def _variable(stored: StoredVariables, node: int) -> Any:
    return next((a for a in stored.objects[node].attributes if a.name == "VARIABLE_VALUE"), None)


def _walk(model: Any, stored: StoredVariables, start: int | None) -> dict[int, tuple[Any, str, int | None]]:
    """Each of the model's objects by id, with its path and the node that stands at that path."""
    found = {id(model): (model, "", start)}
    queue = deque([model])
    while queue:
        _, path, node = found[id(parent := queue.popleft())]
        edges = {} if node is None else _children(stored, node)
        for name, child in tf.train.TrackableView.children(parent).items():
            known = found.get(id(child))
            # An object has many paths, and one that the checkpoint has too is enough.
            if layers.is_training_object(child) or (known and (known[2] is not None or name not in edges)):
                continue
            found[id(child)] = child, f"{path}/{name}".lstrip("/"), edges.get(name)
            queue.append(child)
    return found


def _stored_below(stored: StoredVariables, start: int, only: set[str] | None) -> dict[int, str]:
    found, queue = {start: ""}, deque([start])
    while queue:
        for name, child in _children(stored, node := queue.popleft()).items():
            names = _children(stored, child).keys()
            is_for_training = (
                names & {"_iterations", "iter"}
                or names >= {"total", "count"}
                or (TRAINING_STATE.search(name) and not names & _LAYER_WEIGHTS)
            )
            if child not in found and not is_for_training and (only is None or node != start or name in only):
                found[child] = f"{found[node]}/{name}".lstrip("/")
                queue.append(child)
    return found


def _label(path: str, name: str) -> str:
    """Keras's paths are positions, which say little without the variable's name."""
    is_positional = "_operations/" in path or "layer_with_weights" in path or "_layers/" in path
    return name if is_positional and "/" in name else path


def _by_layer_names(found: list[tuple[Any, str, int]], stored: StoredVariables, owners: dict[int, Any]) -> list[int]:
    """The node of each variable, given with its path and the node there. A chosen name goes before a position."""
    by_role: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, (variable, path, _) in enumerate(found):
        if id(variable) in owners and _label(path, name := layers.variable_name(variable)) != path:
            by_role[type(owners[id(variable)]).__name__, name.rpartition("/")[2]].append(index)
    nodes = [node for _, _, node in found]
    for (kind, _), indices in by_role.items():
        ours = [(owners[id(found[index][0])].name, kind) for index in indices]
        theirs = [_layer_name(_variable(stored, found[index][2])) for index in indices]
        is_telling = len({name for name, _ in ours}) == len(ours)
        for index, position in zip(indices, pairing.pair_layers(ours, theirs), strict=True) if is_telling else ():
            nodes[index] = found[indices[position or 0]][2]
    return nodes


def _layer_name(attribute: Any) -> str:
    return ["", *attribute.full_name.split("/")][-2]


def _match(model: Any, stored: StoredVariables, start: int) -> Match:
    match, ours, owners = Match(start), _walk(model, stored, start), layers.owners(model)
    differences, found = match.differences, []
    for thing, path, node in ours.values():
        if not layers.is_variable(thing):
            attributes = () if node is None else stored.objects[node].attributes
            match.has_other_state |= any(attribute.name.startswith("table") for attribute in attributes)
        elif node is not None and _variable(stored, node):
            found.append((thing, path, node))
        elif id(thing) in owners or not TRAINING_STATE.search(path):
            differences.missing.append(_label(path, layers.variable_name(thing)))
    for (thing, path, _), node in zip(found, _by_layer_names(found, stored, owners), strict=True):
        attribute, label = _variable(stored, node), _label(path, layers.variable_name(thing))
        match.variables.append((thing, node))
        differences.compare_shapes(label, stored.shapes[attribute.checkpoint_key], thing.shape)
        if (layer := owners.get(id(thing))) and label != path and layer.name == label.split("/")[-2]:
            pairing.compare_names(differences, _layer_name(attribute), layer.name, type(layer).__name__)
    untracked = [weight for weight in layers.weights_of(model) if id(weight) not in ours]
    covered = {id(internals.backend_variable(thing)) for thing, _ in match.variables}
    # Keras 2 counts a model's own metrics among its weights.
    covered |= {id(v) for layer in layers.all_layers(model) for metric in layer.metrics for v in metric.variables}
    unsaved = [layers.variable_name(w) for w in untracked if id(w) not in covered and layers.family(model)]
    differences.missing += [name + _UNSAVED * (index == 0) for index, name in enumerate(unsaved)]
    # A `tf.train.Checkpoint` of the user's own names all that it wants from the root.
    only = set(tf.train.TrackableView.children(model)) if isinstance(model, tf.train.Checkpoint) else None
    used = {node for _, node in match.variables}
    for node, path in _stored_below(stored, start, only).items():
        if (
            node not in used
            and (attribute := _variable(stored, node))
            and not stored.is_counter(attribute.checkpoint_key)
        ):
            differences.unexpected.append(_label(path, attribute.full_name))
    return match


def _is_whole_model(stored: StoredVariables, node: int) -> bool:
    """Deep inside a holder, a lone layer that fits may be one part of a larger model."""
    return not _children(stored, node).keys() & _LAYER_WEIGHTS


def _containers(stored: StoredVariables, level: dict[str, int]) -> dict[str, int]:
    """These objects, and those inside the ones that are mere holders, with no variable or layer list of their own."""
    found = dict(level)
    for _ in range(_SEARCH_DEPTH - 1):
        edges = {path: _children(stored, node) for path, node in level.items() if not TRAINING_STATE.search(path)}
        is_model = {
            path: any(
                name.startswith(("_", "layer", "keras_api")) or _variable(stored, node) for name, node in inner.items()
            )
            for path, inner in edges.items()
        }
        level = {
            f"{path}/{name}": node
            for path, inner in edges.items()
            if not is_model[path]
            for name, node in inner.items()
        }
        found |= level
    return found


def find_match(model: Any, stored: StoredVariables, key: str | None) -> Match:
    roots = {name: node for name, node in _children(stored, 0).items() if not _variable(stored, node)}
    if key is not None:
        node: int | None = 0
        for part in filter(None, key.replace(".", "/").split("/")):
            node = None if node is None else _children(stored, node).get(part)
        if node is None:
            raise EvaluationError(f"the checkpoint has no {key!r}; set `checkpoint_key` to one of: {short_list(roots)}")
        places = {key: node}
    else:
        places = {"": 0} | ({} if isinstance(model, tf.train.Checkpoint) else _containers(stored, roots))
    matches = {name: _match(model, stored, node) for name, node in places.items()}
    fitting = {
        frozenset(n for _, n in m.variables): name
        for name, m in matches.items()
        if not m.differences and m.variables and ("/" not in name or key or _is_whole_model(stored, m.node))
    }
    if len(fitting) > 1:
        raise EvaluationError(
            f"several objects fit the model; set `checkpoint_key` to one of: {short_list(fitting.values())}"
        )
    if fitting:
        return matches[next(iter(fitting.values()))]
    nearest = min(
        matches, key=lambda name: (-len(matches[name].variables), not name, TRAINING_STATE.search(name) is not None)
    )
    is_keras_2 = any("layer_with_weights" in name for name in stored.shapes) and layers.family(model) is layers.keras
    matches[nearest].differences.check(_KERAS_2_ADVICE if is_keras_2 else "")
    raise EvaluationError("the model has no variables to restore; build it, or call it once, first")


def _averages(stored: StoredVariables) -> dict[int, int]:
    """From each variable's node to its moving average's."""
    averages: dict[int, int] = {}
    for node, proto in enumerate(stored.objects):
        edges = _children(stored, node)
        if {"_trainable_variables", "_model_variables_moving_average"} <= edges.keys():
            shadows = _children(stored, edges["_model_variables_moving_average"])
            originals = _children(stored, edges["_trainable_variables"])
            averages |= {originals[index]: shadow for index, shadow in shadows.items() if index in originals}
        slots = (slot for slot in proto.slot_variables if slot.slot_name == "average")
        averages |= {slot.original_variable_node_id: slot.slot_variable_node_id for slot in slots}
    return averages


def plan(match: Match, stored: StoredVariables, *, ema: bool) -> list[tuple[Any, str]]:
    averages = _averages(stored) if ema else {}
    if ema and not any(node in averages for _, node in match.variables):
        raise EvaluationError(NO_AVERAGES)
    return [
        (variable, _variable(stored, averages.get(node, node)).checkpoint_key) for variable, node in match.variables
    ]


def restore_other_state(model: Any, match: Match, stored: StoredVariables) -> None:
    holder = model
    if match.node != 0:
        path = _stored_below(stored, 0, None)[match.node]
        for name in reversed(path.split("/")):
            holder = tf.train.Checkpoint(**{name: holder})
    elif not isinstance(model, tf.train.Checkpoint):
        holder = tf.train.Checkpoint(model)
    holder.read(stored.prefix).expect_partial()
