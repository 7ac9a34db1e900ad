"""Compares two checkpoints or two settings: `compare`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.options import (
    CONFIG,
    AsJson,
    ConfigFile,
    DatasetName,
    EvaluationName,
    JobName,
    StateOverride,
    Top,
)
from orchestrator.cli.output import print_json, print_rows, print_table, say
from orchestrator.config.document import locate_state
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.formatting import counted, interval, printable
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read import evaluations

if TYPE_CHECKING:
    from orchestrator.reports.compare import Comparison


def _print_comparisons(comparisons: list["Comparison"]) -> None:
    rows = []
    for each in comparisons:
        bounds = method = None
        if each.interval:
            bounds = interval(each.interval.low, each.interval.high)
            method = f"{each.interval.method}, {each.interval.count} pairs"
        rows.append([each.metric, each.a, each.b, each.a - each.b, bounds, each.verdict, method])
    print_table(["metric", "A", "B", "A - B", "95% interval", "verdict", "method"], rows)


def _print_changes(changes: dict[str, Any], top: int) -> None:
    """Prints the examples that A has fixed and broken against B, and their counts by class and by slice."""
    print(f"\nAgainst B, A has fixed {counted(changes['fixed'], 'example')} and broken {changes['broken']}.")
    print_rows("By class", [row for row in changes["classes"] if row["fixed"] or row["broken"]][:top])
    print_rows("By slice", changes["slices"][:top])
    print_rows("Broken", changes["broken_examples"])
    print_rows("Fixed", changes["fixed_examples"])


def compare(
    a: EvaluationName,
    b: EvaluationName,
    job: JobName = None,
    examples: Annotated[bool, typer.Option("--examples", help="Also what A has fixed and broken.")] = False,
    max_drop: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 0 only if A is shown to be at most X worse than B.")
    ] = None,
    dataset: DatasetName = None,
    top: Top = None,
    as_json: AsJson = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Tell whether two evaluations really differ."""
    from orchestrator.reports.compare import check_max_drop, compare_scores
    from orchestrator.reports.errors import changes_between, choose_dataset

    default_top = 1000 if as_json else 20
    top = top or default_top
    changes = None
    gate = None
    with open_database(locate_state(config, state_dir)) as db:
        first = evaluations.find(db, a, job)
        second = evaluations.find(db, b, job)
        comparisons = compare_scores(db, first, second, with_gate=max_drop is not None)
        if examples:
            changes = changes_between(db, first, second, choose_dataset(db, first, dataset), top)
        if max_drop is not None:
            gate = check_max_drop(db, first.job, comparisons, max_drop)
    if first.version != second.version:
        say("warning: these are of different jobs or job versions, so their scores may not be comparable")
    if as_json:
        answer = {"a": first.summary(), "b": second.summary(), "metrics": list(map(asdict, comparisons))}
        if changes:
            answer["examples"] = changes
        if gate:
            answer["gate"] = asdict(gate)
        print_json(answer)
    else:
        print(printable(f"A: {first.title}"), printable(f"B: {second.title}"), "", sep="\n")
        _print_comparisons(comparisons)
        if changes:
            _print_changes(changes, top)
    if gate and not gate.passed:
        raise OrchestratorError(str(gate))
    if gate:
        say(str(gate))
