"""Which stored layer or weight is which of the model's: by name where both sides chose it, else by position."""

import re
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.backends.shared.differences import Differences

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?")


def split_number(name: str) -> tuple[str, int]:
    """`dense_3` is the fourth `dense`."""
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2] or 0)) if match else (name, 0)


def is_made_up(name: str, layer_class: str) -> bool:
    """Names that Keras made up differ from process to process."""
    stem = split_number(name)[0].replace("_", "").lower().replace("convolution", "conv").removeprefix("cudnn")
    return stem in (layer_class.replace("_", "").lower(), "model", "functional", "sequential")


def pair_layers(ours: Sequence[tuple[str, str]], theirs: Sequence[str]) -> list[int | None]:
    """For each of our layers, given as its name and class, the position of the stored one."""
    chosen = {
        index: theirs.index(name)
        for index, (name, kind) in enumerate(ours)
        if theirs.count(name) == 1 and not is_made_up(name, kind)
    }
    left = (position for position in range(len(theirs)) if position not in chosen.values())
    return [chosen[index] if index in chosen else next(left, None) for index in range(len(ours))]


def ranked(names: Sequence[str], depth: int) -> list[tuple[tuple[str, int], ...]]:
    """The last parts of each name, with `dense_3` and `dense_7` as the first and second of their kind."""
    paths = [[split_number(part) for part in name.removesuffix(":0").split("/")[-depth:]] for name in names]
    numbers = defaultdict(set)
    for path in paths:
        for level, (stem, number) in enumerate(path):
            numbers[tuple(path[:level]), stem].add(number)
    return [
        tuple((stem, sorted(numbers[tuple(path[:at]), stem]).index(number)) for at, (stem, number) in enumerate(path))
        for path in paths
    ]


def pair_weights(ours: Sequence[str], theirs: Sequence[str]) -> list[int] | None:
    """For each of our weights, the position of the stored one. None where the names do not tell.

    The old layout lists trainable weights first, so freezing a layer moves its weights. A made-up name
    still tells in which order the layers were created.
    """
    for depth in range(2, max((name.count("/") + 2 for name in ours), default=0)):
        our_keys, their_keys = ranked(ours, depth), ranked(theirs, depth)
        positions = {key: position for position, key in enumerate(their_keys)}
        if len(positions) == len(theirs) == len(ours) and positions.keys() == set(our_keys):
            return [positions[key] for key in our_keys]
    return None


def moved_groups(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, str]:
    """In the layout of `.weights.h5`, where each layer that has moved is stored. Both map a path to a name."""
    siblings: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in sorted(ours, key=lambda path: path.count("/")):
        parent, _, last = path.rpartition("/")
        if parent.rpartition("/")[2] == "layers":
            siblings[parent, split_number(last)[0]].append(path)
    moved: dict[str, str] = {}
    for (parent, kind), paths in siblings.items():
        places = [relocated(parent, moved) + path.removeprefix(parent) for path in paths]
        order = pair_layers([(ours[path], kind) for path in paths], [theirs.get(place, "") for place in places])
        moved |= {paths[index]: places[at] for index, at in enumerate(order) if at is not None and at != index}
    return moved


def relocated(path: str, moved: dict[str, str]) -> str:
    group = max((group for group in moved if f"{path}/".startswith(f"{group}/")), key=len, default=None)
    return path if group is None else moved[group] + path.removeprefix(group)


def compare_names(differences: Differences, stored: str | None, wanted: str, layer_class: str) -> None:
    """Only two chosen names can disagree."""
    if stored and stored != wanted and not is_made_up(stored, layer_class) and not is_made_up(wanted, layer_class):
        message = f"layer {stored!r} in the checkpoint is {wanted!r} in the model"
        if message not in differences.renamed:
            differences.renamed.append(message)
