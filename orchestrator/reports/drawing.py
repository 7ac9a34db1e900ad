"""Draws an outline with Graphviz."""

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


def _text(*lines: str) -> str:
    """Never HTML, and never one of Graphviz's own escapes."""
    return graphviz.nohtml("\\n".join(graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines))


def _colour(index: int) -> str:
    return "#" + "".join(
        f"{round(part * 255):02x}" for part in colorsys.hsv_to_rgb((0.08 + index * _GOLDEN_TURN) % 1, 0.5, 1)
    )


def _group(name: str, depth: int) -> str:
    return "/".join(name.split("/")[:depth])


def _readable_depth(nodes: list[Node]) -> int:
    deepest = max((node.name.count("/") + 1 for node in nodes), default=1)
    fitting = [
        depth for depth in range(1, deepest + 1) if len({_group(n.name, depth) for n in nodes}) <= _READABLE_NODES
    ]
    return max(fitting, default=1)


def _role(members: list[Node]) -> str:
    if len(members) > 1:
        return "scope"
    kind = members[0].kind
    return "input" if kind in ("Placeholder", "InputLayer") else "variable" if kind.startswith("Var") else "op"


def _edges(nodes: list[Node], shown: set[str], depth: int) -> dict[tuple[str, str], list[str]]:
    """Edges pass through minor nodes that are not shown."""
    by_name = {node.name: node for node in nodes}
    edges: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in (node for node in nodes if node.name in shown):
        waiting, seen = list(node.inputs), set()
        while waiting:
            source, shape = waiting.pop()
            ends = _group(source, depth), _group(node.name, depth)
            if source in shown and ends[0] != ends[1] and shape not in edges[ends]:
                edges[ends].append(shape)
            elif source not in shown and source not in seen and source in by_name and by_name[source].is_minor:
                seen.add(source)
                waiting += by_name[source].inputs
    return edges


def draw(nodes: list[Node], *, depth: int | None, highlights: list[str], everything: bool) -> graphviz.Digraph:
    visible = [node for node in nodes if everything or not (node.for_training or node.is_minor)]
    depth = depth or _readable_depth(visible)
    groups: dict[str, list[Node]] = defaultdict(list)
    for node in visible:
        groups[_group(node.name, depth)].append(node)
    ids = {name: f"n{index}" for index, name in enumerate(groups)}
    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = graphviz.Digraph(
        graph_attr={"ranksep": "0.28", "nodesep": "0.25", "newrank": "true", **font},
        node_attr={"shape": "box", "style": "rounded,filled", "color": "#5b6676", "height": "0.3", **font},
        edge_attr={"color": "#8891a0", "fontcolor": "#4a5463", "arrowsize": "0.6", **font, "fontsize": "9"},
    )

    def add(parent: graphviz.Digraph, names: list[str], level: int) -> None:
        scopes: dict[str, list[str]] = defaultdict(list)
        for name in names:
            scopes[_group(name, level)].append(name)
        for scope, inside in scopes.items():
            if len(inside) > 1 and level < depth:
                with parent.subgraph(name=f"cluster_{ids[inside[0]]}_{level}") as cluster:
                    cluster.attr(label=_text(scope.rpartition("/")[2]), labeljust="l", style="rounded", color="#b4bccb")
                    add(cluster, inside, level + 1)
                continue
            members, title = (
                groups[inside[0]],
                "/".join(inside[0].split("/")[level - 1 :]) or inside[0].rpartition("/")[2],
            )
            detail = members[0].kind if len(members) == 1 else f"{len(members)} nodes"
            marks = [_colour(i) for i, regex in enumerate(highlights) if any(re.search(regex, m.name) for m in members)]
            fill = {
                "fillcolor": ":".join(marks) or _FILLS[_role(members)],
                **({"style": "striped"} if len(marks) > 1 else {}),
            }
            parent.node(ids[inside[0]], _text(title) if title == detail else _text(title, detail), **fill)

    add(graph, list(groups), 1)
    for (source, target), shapes in _edges(nodes, {node.name for node in visible}, depth).items():
        if shapes:
            graph.edge(ids[source], ids[target], _text(*(f" {shape}" for shape in shapes[:2] if shape)))
    if highlights:
        with graph.subgraph(name="cluster_legend") as legend:
            legend.attr(label="highlights", style="dashed", color="#b4bccb")
            for index, regex in enumerate(highlights):
                legend.node(f"legend{index}", _text(regex), fillcolor=_colour(index))
    return graph


def save(graph: graphviz.Digraph, path: Path) -> None:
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
