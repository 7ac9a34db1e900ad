"""Any model as a plain list of nodes, which a back end makes and `graph` draws."""

from dataclasses import dataclass, field


@dataclass
class Node:
    """One layer or op of a model.

    `name` has its scopes before it, separated by slashes. Each input is a name and the shape that comes from it.
    """

    name: str
    kind: str
    inputs: list[tuple[str, str]] = field(default_factory=list)
    for_training: bool = False
    # This marks constants, reads and the like, which clutter a picture.
    is_minor: bool = False
