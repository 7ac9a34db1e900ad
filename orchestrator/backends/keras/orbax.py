"""What `keras.callbacks.OrbaxCheckpoint` stores, which goes by each variable's path."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.backends.keras import pairing
from orchestrator.backends.shared.differences import NO_AVERAGES, Differences
from orchestrator.backends.shared.orbax_files import Leaf, read_tree
from orchestrator.checkpoints.formats.orbax import KERAS_ITEM, TREE
from orchestrator.core.errors import EvaluationError


@dataclass
class KerasTree:
    weights: dict[str, Leaf]
    # By name alone.
    optimiser: dict[str, Leaf]
    # The content of each file, in dicts that stand for folders.
    assets: dict[str, Any]
    architecture: str | None


def read_keras_tree(folder: Path) -> KerasTree:
    leaves, strings = read_tree(folder / KERAS_ITEM), folder / "model_config" / "_strings.json"
    tree = KerasTree({}, {}, {}, json.loads(strings.read_bytes()).get("config") if strings.exists() else None)
    for (kind, *path), leaf in leaves.items():
        if kind in ("trainable_variables", "non_trainable_variables") and path[-1] != "seed_generator_state":
            tree.weights["/".join(path)] = leaf
        elif kind == "optimizer_variables":
            tree.optimiser[path[-1]] = leaf
    for (*folders, name), leaf in read_tree(folder / "assets").items() if (folder / "assets" / TREE).exists() else ():
        place = tree.assets
        for each in folders:
            place = place.setdefault(each, {})
        place[name] = leaf.read()
    return tree


def pair_by_path(weights: list[Any], tree: KerasTree, *, ema: bool) -> list[tuple[Any, Leaf]]:
    """Keras itself passes over whatever it finds no place for."""
    ours, theirs = [weight.path for weight in weights], list(tree.weights)
    places = pairing.pair_weights(ours, theirs)
    # Where they do not pair up, this keeps made-up names out of the list of differences.
    alike = dict(zip(pairing.ranked(theirs, 2), theirs, strict=True))
    nearest = [alike.get(key, path) for key, path in zip(pairing.ranked(ours, 2), ours, strict=True)]
    paths, differences, pairs = [theirs[place] for place in places] if places else nearest, Differences(), []
    for weight, path in zip(weights, paths, strict=True):
        if (leaf := tree.weights.get(path)) is None:
            differences.missing.append(path)
            continue
        differences.compare_shapes(path, leaf.shape, weight.shape)
        if ema and weight.trainable and (leaf := tree.optimiser.get(f"{path.replace('/', '_')}_average")) is None:
            raise EvaluationError(NO_AVERAGES)
        pairs.append((weight, leaf))
    differences.unexpected = sorted(set(theirs) - set(paths))
    differences.missing += [own for own, path in zip(ours, paths, strict=True) if paths.count(path) > 1]
    differences.check()
    return pairs
