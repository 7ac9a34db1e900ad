"""Restores a `tf.train.Checkpoint` into an object, by walking the two object graphs side by side.

TensorFlow's own checks either pass a renamed layer or reject good files, and neither reports a layer
that only the checkpoint has.
"""

from collections import defaultdict, deque
from collections.abc import Container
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
    """How a model's variables pair with those below one node of a checkpoint, and what does not fit."""

    node: int
    differences: Differences = field(default_factory=Differences)
    # Each of the model's variables is listed with its node.
    variables: list[tuple[Any, int]] = field(default_factory=list)
    # Other state is lookup tables and the like, which only TensorFlow can restore.
    has_other_state: bool = False


def _children(stored: StoredVariables, node: int) -> dict[str, int]:
    return {child.local_name: child.node_id for child in stored.objects[node].children}


def _variable_attribute(stored: StoredVariables, node: int) -> Any:
    """Returns the attribute with a stored variable's name and key, or None if the node is not a variable."""
    attributes = stored.objects[node].attributes
    return next((attribute for attribute in attributes if attribute.name == "VARIABLE_VALUE"), None)


def _walk_model(model: Any, stored: StoredVariables, start: int | None) -> dict[int, tuple[Any, str, int | None]]:
    """Returns each of the model's objects by id, with its path and the checkpoint's node at that path, if any."""
    objects = {id(model): (model, "", start)}
    queue = deque([model])
    while queue:
        parent = queue.popleft()
        _, path, node = objects[id(parent)]
        edges = {} if node is None else _children(stored, node)
        for name, child in tf.train.TrackableView.children(parent).items():
            known = objects.get(id(child))
            # An object has many paths, and one that the checkpoint has too is enough.
            adds_nothing = known and (known[2] is not None or name not in edges)
            if layers.is_training_object(child) or adds_nothing:
                continue
            objects[id(child)] = child, f"{path}/{name}".lstrip("/"), edges.get(name)
            queue.append(child)
    return objects


def _is_training_node(stored: StoredVariables, name: str, node: int) -> bool:
    """Returns whether a stored object is an optimiser, a metric or other state that only training needs."""
    members = _children(stored, node).keys()
    is_optimiser = members & {"_iterations", "iter"}
    is_metric = members >= {"total", "count"}
    return bool(is_optimiser or is_metric or (TRAINING_STATE.search(name) and not members & _LAYER_WEIGHTS))


def _stored_below(stored: StoredVariables, start: int, only: set[str] | None) -> dict[int, str]:
    """Returns the path of each node below `start`, without those that only training needs.

    If `only` is given, it names the children of `start` that are followed.
    """
    paths = {start: ""}
    queue = deque([start])
    while queue:
        node = queue.popleft()
        for name, child in _children(stored, node).items():
            is_followed = only is None or node != start or name in only
            if not _is_training_node(stored, name, child) and child not in paths and is_followed:
                paths[child] = f"{paths[node]}/{name}".lstrip("/")
                queue.append(child)
    return paths


def _label(path: str, name: str) -> str:
    """Returns what messages call a variable: its path, or its name if the path is only a position in Keras."""
    is_positional = "_operations/" in path or "layer_with_weights" in path or "_layers/" in path
    return name if is_positional and "/" in name else path


def _pair_by_layer_names(
    paired: list[tuple[Any, str, int]], stored: StoredVariables, owners: dict[int, Any]
) -> list[int]:
    """Returns the node for each variable, which is given with its path and the node at that path.

    Among layers of one class, a name that the user chose takes precedence over the layer's position.
    """
    # A role is a layer's class and a variable's own name, such as a Dense layer's kernel.
    by_role: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, (variable, path, _) in enumerate(paired):
        if id(variable) not in owners:
            continue
        name = layers.variable_name(variable)
        if _label(path, name) != path:
            layer_class = type(owners[id(variable)]).__name__
            by_role[layer_class, name.rpartition("/")[2]].append(index)
    variables = [variable for variable, _, _ in paired]
    nodes_by_path = [node for _, _, node in paired]
    nodes = list(nodes_by_path)
    for (layer_class, _), indices in by_role.items():
        model_layers = [(owners[id(variables[index])].name, layer_class) for index in indices]
        stored_names = [_layer_name(_variable_attribute(stored, nodes_by_path[index])) for index in indices]
        are_names_unique = len({name for name, _ in model_layers}) == len(model_layers)
        if are_names_unique:
            for index, position in zip(indices, pairing.pair_layers(model_layers, stored_names), strict=True):
                nodes[index] = nodes_by_path[indices[position or 0]]
    return nodes


def _layer_name(attribute: Any) -> str:
    """Returns the layer's part of a stored variable's name, or an empty string if it has none."""
    return ["", *attribute.full_name.split("/")][-2]


def _match(model: Any, stored: StoredVariables, start: int) -> Match:
    """Pairs the model's variables with those below the node `start`, and notes every difference."""
    match = Match(start)
    differences = match.differences
    objects = _walk_model(model, stored, start)
    owners = layers.owners(model)
    paired = []
    for member, path, node in objects.values():
        if not layers.is_variable(member):
            attributes = () if node is None else stored.objects[node].attributes
            match.has_other_state |= any(attribute.name.startswith("table") for attribute in attributes)
        elif node is not None and _variable_attribute(stored, node):
            paired.append((member, path, node))
        elif id(member) in owners or not TRAINING_STATE.search(path):
            differences.missing.append(_label(path, layers.variable_name(member)))
    for (variable, path, _), node in zip(paired, _pair_by_layer_names(paired, stored, owners), strict=True):
        attribute = _variable_attribute(stored, node)
        label = _label(path, layers.variable_name(variable))
        match.variables.append((variable, node))
        differences.compare_shapes(label, stored.shapes[attribute.checkpoint_key], variable.shape)
        layer = owners.get(id(variable))
        if layer and label != path and layer.name == label.split("/")[-2]:
            pairing.compare_names(differences, _layer_name(attribute), layer.name, type(layer).__name__)
    if unsaved := _unsaved_weights(model, objects.keys(), match):
        differences.missing += [unsaved[0] + _UNSAVED, *unsaved[1:]]
    differences.unexpected += _unexpected_variables(model, stored, match)
    return match


def _unsaved_weights(model: Any, tracked_ids: Container[int], match: Match) -> list[str]:
    """Returns the names of a Keras model's weights that a `tf.train.Checkpoint` cannot reach."""
    untracked = [weight for weight in layers.weights_of(model) if id(weight) not in tracked_ids]
    covered = {id(internals.backend_variable(variable)) for variable, _ in match.variables}
    # Keras 2 counts a model's own metrics among its weights.
    metrics = (metric for layer in layers.all_layers(model) for metric in layer.metrics)
    covered |= {id(variable) for metric in metrics for variable in metric.variables}
    return [layers.variable_name(weight) for weight in untracked if id(weight) not in covered and layers.family(model)]


def _unexpected_variables(model: Any, stored: StoredVariables, match: Match) -> list[str]:
    """Returns the labels of the stored variables that the match leaves over, without counters."""
    # A `tf.train.Checkpoint` of the user's own names all that it wants from the root.
    only = set(tf.train.TrackableView.children(model)) if isinstance(model, tf.train.Checkpoint) else None
    used = {node for _, node in match.variables}
    unexpected = []
    for node, path in _stored_below(stored, match.node, only).items():
        if node in used:
            continue
        attribute = _variable_attribute(stored, node)
        if attribute and not stored.is_counter(attribute.checkpoint_key):
            unexpected.append(_label(path, attribute.full_name))
    return unexpected


def _is_whole_model(stored: StoredVariables, node: int) -> bool:
    """Returns whether a node is more than a lone layer, which deep in a holder may be part of a larger model."""
    return not _children(stored, node).keys() & _LAYER_WEIGHTS


def _is_holder(stored: StoredVariables, children: dict[str, int]) -> bool:
    """Returns whether an object with these children only holds others, with no variable or layer list of its own."""
    return not any(
        name.startswith(("_", "layer", "keras_api")) or _variable_attribute(stored, node)
        for name, node in children.items()
    )


def _candidate_roots(stored: StoredVariables, level: dict[str, int]) -> dict[str, int]:
    """Returns, by path, the nodes at which a model may start: these, and those inside the mere holders among them."""
    candidates = dict(level)
    for _ in range(_SEARCH_DEPTH - 1):
        next_level = {}
        for path, node in level.items():
            if TRAINING_STATE.search(path):
                continue
            children = _children(stored, node)
            if _is_holder(stored, children):
                next_level.update({f"{path}/{name}": child for name, child in children.items()})
        candidates |= next_level
        level = next_level
    return candidates


def _places_to_try(model: Any, stored: StoredVariables, key: str | None) -> dict[str, int]:
    """Returns the node that `checkpoint_key` names, or without one every node where the model may be, by path."""
    roots = {name: node for name, node in _children(stored, 0).items() if not _variable_attribute(stored, node)}
    if key is None:
        if isinstance(model, tf.train.Checkpoint):
            return {"": 0}
        return {"": 0} | _candidate_roots(stored, roots)
    node = 0
    for part in filter(None, key.replace(".", "/").split("/")):
        children = _children(stored, node)
        if part not in children:
            raise EvaluationError(f"the checkpoint has no {key!r}; set `checkpoint_key` to one of: {short_list(roots)}")
        node = children[part]
    return {key: node}


def find_match(model: Any, stored: StoredVariables, key: str | None) -> Match:
    """Finds the one stored object that fits the model. Raises EvaluationError if none does, or if several do."""
    matches = {path: _match(model, stored, node) for path, node in _places_to_try(model, stored, key).items()}
    # Paths that lead to the same variables count as one.
    fitting = {}
    for path, match in matches.items():
        if match.differences or not match.variables:
            continue
        if "/" not in path or key or _is_whole_model(stored, match.node):
            fitting[frozenset(node for _, node in match.variables)] = path
    if len(fitting) > 1:
        raise EvaluationError(
            f"several objects fit the model; set `checkpoint_key` to one of: {short_list(fitting.values())}"
        )
    if fitting:
        return matches[next(iter(fitting.values()))]
    # The error describes the object with the most variables in common, and by preference one with a plain name.
    nearest = min(
        matches, key=lambda path: (-len(matches[path].variables), not path, TRAINING_STATE.search(path) is not None)
    )
    is_keras_2 = any("layer_with_weights" in name for name in stored.shapes) and layers.family(model) is layers.keras
    matches[nearest].differences.check(_KERAS_2_ADVICE if is_keras_2 else "")
    raise EvaluationError("the model has no variables to restore; build it, or call it once, first")


def _averages(stored: StoredVariables) -> dict[int, int]:
    """Returns the node of each variable's moving average, by the variable's own node."""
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


def plan_assignments(match: Match, stored: StoredVariables, *, ema: bool) -> list[tuple[Any, str]]:
    """Returns each of the model's variables with the key to read it from, or with its average's for `ema`."""
    averages = _averages(stored) if ema else {}
    if ema and not any(node in averages for _, node in match.variables):
        raise EvaluationError(NO_AVERAGES)
    return [
        (variable, _variable_attribute(stored, averages.get(node, node)).checkpoint_key)
        for variable, node in match.variables
    ]


def restore_other_state(model: Any, match: Match, stored: StoredVariables) -> None:
    """Has TensorFlow itself restore the model, which also fills its lookup tables."""
    holder = model
    if match.node != 0:
        # The model must lie at the same path as in the checkpoint.
        path = _stored_below(stored, 0, None)[match.node]
        for name in reversed(path.split("/")):
            holder = tf.train.Checkpoint(**{name: holder})
    elif not isinstance(model, tf.train.Checkpoint):
        holder = tf.train.Checkpoint(model)
    holder.read(stored.prefix).expect_partial()
