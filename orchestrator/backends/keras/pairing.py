"""Pairs stored layers and weights with the model's: by name where both sides chose one, and otherwise by position."""

import re
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.backends.shared.differences import Differences

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?")


def split_number(name: str) -> tuple[str, int]:
    """Splits a name such as `dense_3` into `dense` and 3. A name without a number gets 0."""
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2] or 0)) if match else (name, 0)


def is_made_up(name: str, layer_class: str) -> bool:
    """Returns whether Keras generated the name. Such names differ from process to process."""
    stem = split_number(name)[0].replace("_", "").lower().replace("convolution", "conv").removeprefix("cudnn")
    return stem in (layer_class.replace("_", "").lower(), "model", "functional", "sequential")


def pair_layers(ours: Sequence[tuple[str, str]], theirs: Sequence[str]) -> list[int | None]:
    """Returns the position of the stored layer for each of ours, or None. Ours are given by name and class."""
    chosen = {
        index: theirs.index(name)
        for index, (name, kind) in enumerate(ours)
        if theirs.count(name) == 1 and not is_made_up(name, kind)
    }
    left = (position for position in range(len(theirs)) if position not in chosen.values())
    return [chosen[index] if index in chosen else next(left, None) for index in range(len(ours))]


def ranked(names: Sequence[str], depth: int) -> list[tuple[tuple[str, int], ...]]:
    """Returns a key for each name, made of its last `depth` parts with each number replaced by its rank.

    So `dense_3` and `dense_7` become the first and the second `dense`, whatever numbers Keras gave them.
    """
    paths = [[split_number(part) for part in name.removesuffix(":0").split("/")[-depth:]] for name in names]
    numbers = defaultdict(set)
    for path in paths:
        for level, (stem, number) in enumerate(path):
            numbers[tuple(path[:level]), stem].add(number)
    keys = []
    for path in paths:
        key = []
        for level, (stem, number) in enumerate(path):
            siblings = sorted(numbers[tuple(path[:level]), stem])
            key.append((stem, siblings.index(number)))
        keys.append(tuple(key))
    return keys


def pair_weights(ours: Sequence[str], theirs: Sequence[str]) -> list[int] | None:
    """Returns the position of the stored weight for each of ours, or None if the names do not tell.

    The old layout lists trainable weights first, so freezing a layer moves its weights. A made-up name
    still tells in which order the layers were created.
    """
    for depth in range(2, max((name.count("/") + 2 for name in ours), default=0)):
        our_keys = ranked(ours, depth)
        their_keys = ranked(theirs, depth)
        positions = {key: position for position, key in enumerate(their_keys)}
        if len(positions) == len(theirs) == len(ours) and positions.keys() == set(our_keys):
            return [positions[key] for key in our_keys]
    return None


def moved_groups(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, str]:
    """Returns the stored path of each layer that has moved, by its path in the model.

    The paths are those of the layout of `.weights.h5`. Both arguments map a layer's path to its name.
    """
    siblings: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in sorted(ours, key=lambda path: path.count("/")):
        parent, _, last = path.rpartition("/")
        if parent.rpartition("/")[2] == "layers":
            siblings[parent, split_number(last)[0]].append(path)
    moved: dict[str, str] = {}
    for (parent, kind), paths in siblings.items():
        places = [relocated(parent, moved) + path.removeprefix(parent) for path in paths]
        order = pair_layers([(ours[path], kind) for path in paths], [theirs.get(place, "") for place in places])
        for index, position in enumerate(order):
            if position is not None and position != index:
                moved[paths[index]] = places[position]
    return moved


def relocated(path: str, moved: dict[str, str]) -> str:
    """Returns where a path of the model is stored, given the result of `moved_groups`."""
    enclosing = [group for group in moved if f"{path}/".startswith(f"{group}/")]
    if not enclosing:
        return path
    innermost = max(enclosing, key=len)
    return moved[innermost] + path.removeprefix(innermost)


def compare_names(differences: Differences, stored: str | None, wanted: str, layer_class: str) -> None:
    """Notes a layer as renamed if its two names differ, and Keras made up neither of them."""
    if stored and stored != wanted and not is_made_up(stored, layer_class) and not is_made_up(wanted, layer_class):
        message = f"layer {stored!r} in the checkpoint is {wanted!r} in the model"
        if message not in differences.renamed:
            differences.renamed.append(message)
