"""Compares two checkpoints or two settings: `compare`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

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
from orchestrator.core.errors import OrchestratorError, UsageError
from orchestrator.core.formatting import counted, interval, printable
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import evaluations
from orchestrator.store.read.leaderboard import require_ranking

if TYPE_CHECKING:
    from orchestrator.reports.compare import Comparison, Gate
    from orchestrator.reports.compare_settings import SettingComparison


class _ExampleOptions(NamedTuple):
    """Which set's changed examples are shown, and how many."""

    dataset: str | None
    top: int


class _Outcome(NamedTuple):
    """A comparison as JSON, the function that prints it as text, and what `--max-drop` makes of it."""

    answer: dict[str, Any]
    show: Callable[[], None]
    gate: "Gate | None"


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
    if changes["judged_by"]:
        print(printable(f"The worst are the {changes['judged_by']}."))
    print_rows("By class", [row for row in changes["classes"] if row["fixed"] or row["broken"]][:top])
    print_rows("By slice", changes["slices"][:top])
    print_rows("Broken", changes["broken_examples"])
    print_rows("Fixed", changes["fixed_examples"])
    print_rows("Changed, and wrong in both", changes.get("changed_examples", []))


def _compare_checkpoints(
    db: Reader, a: str, b: str, job: str | None, examples: _ExampleOptions | None, max_drop: float | None
) -> _Outcome:
    from orchestrator.reports.compare import check_max_drop, compare_scores
    from orchestrator.reports.compare_settings import describe_settings_of
    from orchestrator.reports.errors import changes_between, choose_dataset

    first = evaluations.find(db, a, job)
    second = evaluations.find(db, b, job)
    comparisons = compare_scores(db, first, second, with_gate=max_drop is not None)
    on_settings = describe_settings_of(db, first, second)
    answer: dict[str, Any] = {"a": first.summary(), "b": second.summary(), "metrics": list(map(asdict, comparisons))}
    answer["settings"] = on_settings
    changes = None
    if examples:
        changes = changes_between(db, first, second, choose_dataset(db, first, examples.dataset), examples.top)
        answer["examples"] = changes
    if first.version != second.version:
        say("warning: these are of different jobs or job versions, so their scores may not be comparable")

    def show() -> None:
        print(printable(f"A: {first.title}"), printable(f"B: {second.title}"), "", sep="\n")
        _print_comparisons(comparisons)
        if on_settings:
            print(f"\nThose verdicts are on these two checkpoints. {printable(on_settings)}")
        if changes and examples:
            _print_changes(changes, examples.top)

    gate = None if max_drop is None else check_max_drop(db, first.job, comparisons, max_drop)
    return _Outcome(answer, show, gate)


def _print_setting_comparisons(comparisons: list["SettingComparison"], *, is_of_agents: bool) -> None:
    columns = ["metric", "mean of A", "mean of B", "A - B", "95% interval", "p", "verdict"]
    if is_of_agents:
        columns += ["IQM of A", "IQM of B", "P(A beats B)"]
    rows = []
    for each in comparisons:
        bounds = interval(each.interval.low, each.interval.high) if each.interval else None
        p = None if each.p is None else float(f"{each.p:.3g}")
        row = [each.metric, each.a, each.b, each.a - each.b, bounds, p, each.verdict]
        rows.append([*row, each.iqm_a, each.iqm_b, each.a_beats_b] if is_of_agents else row)
    print_table(columns, rows)


def _compare_settings(db: Reader, a: str, b: str, job: str | None, max_drop: float | None) -> _Outcome:
    from orchestrator.reports.compare import check_max_drop
    from orchestrator.reports.compare_settings import choose_job, compare_settings, find_setting
    from orchestrator.reports.study import notes_on_members, study_of

    job = choose_job(db, [a, b], job)
    ranking = require_ranking(db, job)
    study = study_of(db, job, ranking)
    first = find_setting(db, study, a, job)
    second = find_setting(db, study, b, job)
    comparisons = compare_settings(db, study, ranking, first, second)
    if max_drop is not None and first.runs < len(first.members):
        raise OrchestratorError(f"a run of {first.setting} has no score, so A is not shown to be within --max-drop")

    def show() -> None:
        for letter, row in (("A", first), ("B", second)):
            print(printable(f"{letter}: {row.setting} ({counted(row.runs, 'run')}, job {job})"))
            for note in notes_on_members(row):
                print(printable(f"   {note}"))
        print()
        _print_setting_comparisons(comparisons, is_of_agents=study.is_of_agents)
        if comparisons[0].interval:
            print("\nEach run counts with its best checkpoint. The test is Welch's, across the seeds.")
        else:
            print("\nWith one seed of a setting, training's own luck is unmeasured, so there is no test.")

    answer = {"a": asdict(first), "b": asdict(second), "metrics": list(map(asdict, comparisons))}
    gate = None if max_drop is None else check_max_drop(db, job, comparisons, max_drop)
    return _Outcome(answer, show, gate)


def compare(
    a: EvaluationName,
    b: EvaluationName,
    job: JobName = None,
    examples: Annotated[bool, typer.Option("--examples", help="Also what A has fixed and broken.")] = False,
    settings: Annotated[bool, typer.Option("--settings", help="Compare their settings, across seeds.")] = False,
    max_drop: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 0 only if A is shown to be at most X worse than B.")
    ] = None,
    dataset: DatasetName = None,
    top: Top = None,
    as_json: AsJson = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Tell whether two checkpoints, or two settings, really differ."""
    if settings and examples:
        raise UsageError("--examples compares two checkpoints; leave out either it or --settings")
    default_top = 1000 if as_json else 20
    example_options = _ExampleOptions(dataset, top or default_top) if examples else None
    with open_database(locate_state(config, state_dir)) as db:
        if settings:
            answer, show, gate = _compare_settings(db, a, b, job, max_drop)
        else:
            answer, show, gate = _compare_checkpoints(db, a, b, job, example_options, max_drop)
    if as_json:
        print_json(answer | {"gate": asdict(gate)} if gate else answer)
    else:
        show()
    if gate and not gate.passed:
        raise OrchestratorError(str(gate))
    if gate:
        say(str(gate))
