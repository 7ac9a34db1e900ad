"""Reads what `keras.callbacks.OrbaxCheckpoint` stores, where each variable is found by its path."""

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
    """The contents of a Keras model's Orbax folder."""

    weights: dict[str, Leaf]
    # The optimiser's variables, by the last part of their paths.
    optimiser: dict[str, Leaf]
    # The content of each file, in dicts that stand for folders.
    assets: dict[str, Any]
    architecture: str | None


def _read_assets(folder: Path) -> dict[str, Any]:
    assets: dict[str, Any] = {}
    if not (folder / TREE).exists():
        return assets
    for (*parents, name), leaf in read_tree(folder).items():
        place = assets
        for parent in parents:
            place = place.setdefault(parent, {})
        place[name] = leaf.read()
    return assets


def read_keras_tree(folder: Path) -> KerasTree:
    """Returns the folder's architecture and assets, and its variables without reading their values."""
    leaves = read_tree(folder / KERAS_ITEM)
    strings = folder / "model_config" / "_strings.json"
    architecture = json.loads(strings.read_bytes()).get("config") if strings.exists() else None
    weights = {}
    optimiser = {}
    for (kind, *path), leaf in leaves.items():
        if kind in ("trainable_variables", "non_trainable_variables") and path[-1] != "seed_generator_state":
            weights["/".join(path)] = leaf
        elif kind == "optimizer_variables":
            optimiser[path[-1]] = leaf
    return KerasTree(weights, optimiser, _read_assets(folder / "assets"), architecture)


def _find_stored_paths(model_paths: list[str], stored_paths: list[str]) -> list[str]:
    """Returns the path under which to look for each of the model's weights."""
    if positions := pairing.pair_weights(model_paths, stored_paths):
        return [stored_paths[position] for position in positions]
    # They do not pair up. Taking the nearest match keeps made-up names out of the list of differences.
    by_key = dict(zip(pairing.ranked(stored_paths, 2), stored_paths, strict=True))
    return [by_key.get(key, path) for key, path in zip(pairing.ranked(model_paths, 2), model_paths, strict=True)]


def pair_by_path(weights: list[Any], tree: KerasTree, *, ema: bool) -> list[tuple[Any, Leaf]]:
    """Returns each weight with its stored array, or with its moving average for `ema`.

    Raises EvaluationError unless they fit exactly. Keras itself would pass over whatever it finds no place for.
    """
    model_paths = [weight.path for weight in weights]
    paths = _find_stored_paths(model_paths, list(tree.weights))
    differences = Differences()
    pairs = []
    for weight, path in zip(weights, paths, strict=True):
        leaf = tree.weights.get(path)
        if leaf is None:
            differences.missing.append(path)
            continue
        differences.compare_shapes(path, leaf.shape, weight.shape)
        if ema and weight.trainable:
            leaf = tree.optimiser.get(f"{path.replace('/', '_')}_average")
            if leaf is None:
                raise EvaluationError(NO_AVERAGES)
        pairs.append((weight, leaf))
    differences.unexpected = sorted(set(tree.weights) - set(paths))
    differences.missing += [own for own, path in zip(model_paths, paths, strict=True) if paths.count(path) > 1]
    differences.check()
    return pairs
