"""Draws the outline of a model's graph with Graphviz."""

import colorsys
import re
from collections import defaultdict
from pathlib import Path

import graphviz

from orchestrator.core.errors import OrchestratorError, UsageError
from orchestrator.core.files.outputs import write_output
from orchestrator.core.formatting import printable
from orchestrator.protocol.outline import Node

_READABLE_NODES = 60
_GOLDEN_TURN = 0.381966
_FILLS = {"input": "#e3f0e3", "variable": "#f3f0e2", "scope": "#e4e9f2", "op": "white"}


def _label(*lines: str) -> str:
    """Joins lines into a label, which Graphviz reads neither as HTML nor as its own escapes."""
    escaped = (graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines)
    return graphviz.nohtml("\\n".join(escaped))


def _colour(index: int) -> str:
    """Returns the colour of a highlight. Hues are a golden angle apart, so that any number of them differ."""
    hue = (0.08 + index * _GOLDEN_TURN) % 1
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in colorsys.hsv_to_rgb(hue, 0.5, 1))


def _scope_at(name: str, depth: int) -> str:
    """Returns the first `depth` levels of a node's name."""
    return "/".join(name.split("/")[:depth])


def _readable_depth(nodes: list[Node]) -> int:
    """Returns the most levels of scopes that can be opened while the drawing stays readable."""
    deepest = max((node.name.count("/") + 1 for node in nodes), default=1)
    for depth in range(deepest, 1, -1):
        boxes = {_scope_at(node.name, depth) for node in nodes}
        if len(boxes) <= _READABLE_NODES:
            return depth
    return 1


def _role(members: list[Node]) -> str:
    """Returns the key in `_FILLS` for a box that holds these nodes."""
    if len(members) > 1:
        return "scope"
    kind = members[0].kind
    if kind in ("Placeholder", "InputLayer"):
        return "input"
    return "variable" if kind.startswith("Var") else "op"


def _fill(members: list[Node], highlights: list[str]) -> dict[str, str]:
    """Returns the attributes that colour a box: by the highlights that match its nodes, or else by its role."""
    colours = []
    for index, regex in enumerate(highlights):
        if any(re.search(regex, member.name) for member in members):
            colours.append(_colour(index))
    attributes = {"fillcolor": ":".join(colours) or _FILLS[_role(members)]}
    if len(colours) > 1:
        attributes["style"] = "striped"
    return attributes


def _box_label(name: str, level: int, members: list[Node]) -> str:
    """Returns a box's label: its name from that level on, and under it its node's kind or its number of nodes."""
    parts = name.split("/")
    title = "/".join(parts[level - 1 :]) or parts[-1]
    detail = members[0].kind if len(members) == 1 else f"{len(members)} nodes"
    return _label(title) if title == detail else _label(title, detail)


def _edges(nodes: list[Node], shown: set[str], depth: int) -> dict[tuple[str, str], list[str]]:
    """Returns the shapes that flow between each pair of boxes. Edges pass through minor nodes that are not shown."""
    by_name = {node.name: node for node in nodes}
    edges: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in nodes:
        if node.name not in shown:
            continue
        waiting = list(node.inputs)
        seen = set()
        while waiting:
            source, shape = waiting.pop()
            ends = _scope_at(source, depth), _scope_at(node.name, depth)
            if source in shown and ends[0] != ends[1] and shape not in edges[ends]:
                edges[ends].append(shape)
            elif source not in shown and source not in seen and source in by_name and by_name[source].is_minor:
                seen.add(source)
                waiting += by_name[source].inputs
    return edges


def draw(nodes: list[Node], *, depth: int | None, highlights: list[str], everything: bool) -> graphviz.Digraph:
    """Returns a drawing with a box for each node or closed scope, and a frame around each scope that is opened.

    `depth` levels of scopes are opened. Minor nodes and those for training are drawn only with `everything`.
    """
    visible = [node for node in nodes if everything or not (node.for_training or node.is_minor)]
    depth = depth or _readable_depth(visible)
    groups: dict[str, list[Node]] = defaultdict(list)
    for node in visible:
        groups[_scope_at(node.name, depth)].append(node)
    ids = {name: f"n{index}" for index, name in enumerate(groups)}
    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = graphviz.Digraph(
        graph_attr={"ranksep": "0.28", "nodesep": "0.25", "newrank": "true", **font},
        node_attr={"shape": "box", "style": "rounded,filled", "color": "#5b6676", "height": "0.3", **font},
        edge_attr={"color": "#8891a0", "fontcolor": "#4a5463", "arrowsize": "0.6", **font, "fontsize": "9"},
    )

    def add_boxes(parent: graphviz.Digraph, names: list[str], level: int) -> None:
        scopes: dict[str, list[str]] = defaultdict(list)
        for name in names:
            scopes[_scope_at(name, level)].append(name)
        for scope, inside in scopes.items():
            if len(inside) > 1 and level < depth:
                with parent.subgraph(name=f"cluster_{ids[inside[0]]}_{level}") as cluster:
                    title = _label(scope.rpartition("/")[2])
                    cluster.attr(label=title, labeljust="l", style="rounded", color="#b4bccb")
                    add_boxes(cluster, inside, level + 1)
                continue
            box = inside[0]
            members = groups[box]
            parent.node(ids[box], _box_label(box, level, members), **_fill(members, highlights))

    add_boxes(graph, list(groups), 1)
    for (source, target), shapes in _edges(nodes, {node.name for node in visible}, depth).items():
        if shapes:
            graph.edge(ids[source], ids[target], _label(*(f" {shape}" for shape in shapes[:2] if shape)))
    if highlights:
        with graph.subgraph(name="cluster_legend") as legend:
            legend.attr(label="highlights", style="dashed", color="#b4bccb")
            for index, regex in enumerate(highlights):
                legend.node(f"legend{index}", _label(regex), fillcolor=_colour(index))
    return graph


def save(graph: graphviz.Digraph, path: Path) -> None:
    """Writes a drawing in the format that the path's suffix names. All but .dot and .gv need the `dot` program."""
    kind = path.suffix.lower().lstrip(".")
    if kind not in ("dot", "gv", "svg", "png", "pdf"):
        raise UsageError(f"cannot tell the format of {path}; end its name in .dot, .svg, .png or .pdf")
    try:
        content = graph.source.encode() if kind in ("dot", "gv") else graph.pipe(format=kind, quiet=True)
    except graphviz.ExecutableNotFound:
        raise OrchestratorError(
            f"{kind.upper()} needs Graphviz's `dot` program: run `apt install graphviz`, `brew install graphviz` "
            "or `conda install graphviz`, or write a .dot file"
        ) from None
    except graphviz.CalledProcessError as error:
        raise OrchestratorError(f"Graphviz could not lay the graph out; try a smaller --depth: {error}") from None
    write_output(path, content, kind)
