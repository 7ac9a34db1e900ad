"""The pages that look beyond one run's curves: the runs' curves in one chart, and a run's classes and slices."""

from rich.text import Text

from orchestrator.board.widgets import bar, boxed, fit, plain, shares, side_by_side
from orchestrator.core.formatting import counted, interval, metric_label, number
from orchestrator.reports.names import short_names
from orchestrator.reports.terminal_charts import COLOURS, line_chart, symbol
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import board, evaluations, example_records, leaderboard, weakest
from orchestrator.store.read.status import JobStatus, RunStatus, newest

_LEGEND_WIDTH = 38


def overlay(
    db: Reader, job: JobStatus, selected: RunStatus, metric_turn: int, size: tuple[int, int], *, colour: bool
) -> list[Text]:
    """The selected run, and the best of the others."""
    width, height = size
    ranking, own = leaderboard.ranking_of(db, job.name), board.scores_by_step(db, selected)
    if not own:
        return [fit(" it has no scores yet", width, "dim")]
    metrics = sorted(own, key=lambda name: not ranking or name != ranking[:2])
    name = metrics[metric_turn % len(metrics)]
    places = (
        {each.run: place for place, each in enumerate(leaderboard.leaders(db, job.name, ranking))} if ranking else {}
    )
    others = sorted((run for run in job.runs if run is not selected), key=lambda run: places.get(run.name, len(places)))
    runs = sorted([selected, *others[: len(COLOURS) - 1]], key=lambda run: places.get(run.name, len(places)))
    series = tuple(tuple(board.scores_by_step(db, run).get(name, ())) for run in runs)
    columns = max(1, width // _LEGEND_WIDTH)
    names = short_names([run.name for run in job.runs], width // columns - 14)
    entries = [
        fit(
            Text.assemble(
                (symbol(index, colour=colour) * 2 + " ", COLOURS[index]),
                plain(names[run.name], "reverse" if run is selected else ""),
                (f" {number(points[-1][1])}" if points else "", "dim"),
            ),
            width // columns,
        )
        for index, (run, points) in enumerate(zip(runs, series, strict=True))
    ]
    legend = [Text().join(entries[start : start + columns]) for start in range(0, len(entries), columns)]
    chart_height = max(height - len(legend), 5)
    drawn = line_chart(series, width - 2, chart_height - 2, colour=colour, frame=False)
    title = f"{job.name}: {metric_label(*name)} by step · {len(runs)} of {counted(len(job.runs), 'run')}"
    return [*boxed(title, list(map(Text.from_ansi, drawn.splitlines())), width, chart_height), *legend]


def _line(name: object, cells: list[tuple[str, int]], width: int, style: str = "") -> Text:
    rest = [fit(text, size, style, right=True) for text, size in cells]
    return Text(" ").join([fit(str(name), width - sum(size + 1 for _, size in cells), style), *rest])


def _class_lines(rows: list[dict], width: int) -> list[Text]:
    sizes = {"examples": 8, "precision": 9, "recall": 6, "f1": 6}
    room = min(20, max(0, width - 58))
    lines = [_line("class", [*sizes.items(), ("", room)], width, "dim")]
    for row in rows:
        cells = [(f"{row[key]:.6g}" if key == "examples" else f"{row[key]:.3f}", size) for key, size in sizes.items()]
        lines.append(Text(" ").join([_line(row["class"], cells, width - room - 1), bar(row["f1"], room, "cyan")]))
    return lines


def _slice_lines(rows: list[dict], width: int) -> list[Text]:
    lines = [_line("slice", [(rows[0]["metric"], 9), ("95% interval", 18), ("examples", 8), ("", 5)], width, "dim")]
    for row in rows:
        cells = [(number(row["value"]), 9), (interval(row["low"], row["high"]), 18), (str(row["examples"]), 8)]
        lines.append(
            _line(row["slice"], [*cells, ("small" if row["small"] else "", 5)], width, "dim" if row["small"] else "")
        )
    return lines


def classes_and_slices(db: Reader, job: JobStatus, run: RunStatus, size: tuple[int, int]) -> list[Text]:
    """Of the run's best checkpoint, or of its latest where nothing is ranked."""
    width, height = size
    ranking = leaderboard.ranking_of(db, job.name)
    ids = [
        each.evaluation_id
        for each in (leaderboard.leaders(db, job.name, ranking) if ranking else ())
        if each.run == run.name
    ]
    ids += [row["id"] for row in newest(db, run.track_id, "done")]
    datasets = example_records.datasets_of(db, ids[0]) if ids else []
    if not datasets:
        return [fit(" it has no record of classes or slices", width, "dim")]
    evaluation, dataset = (
        evaluations.by_id(db, ids[0]),
        ranking.dataset if ranking and ranking.dataset in datasets else datasets[0],
    )
    classes, slices = weakest.classes(db, evaluation.id, dataset), weakest.slices(db, evaluation, dataset)
    panels = [
        (f"{len(classes)} classes, the weakest first", _class_lines, classes),
        (f"{counted(len(slices), 'slice')}, the weakest first", _slice_lines, slices),
    ]
    panels = [panel for panel in panels if panel[2]]
    heading = fit(
        f" {evaluation.checkpoint}, its {'best' if ranking else 'latest'}"
        + ("" if dataset == "default" else f", on {dataset}"),
        width,
        "bold",
    )
    if not panels:
        return [heading, fit(" it has no classes, and its job no `slices`", width, "dim")]
    if width >= 120:
        widths = shares(width, len(panels))
        boxes = [
            boxed(title, draw(rows[:height], own - 2), own, height - 1)
            for (title, draw, rows), own in zip(panels, widths, strict=True)
        ]
        return [heading, *side_by_side(boxes)]
    last = min(len(panels[-1][2]) + 3, (height - 1) // len(panels)) if len(panels) > 1 else height - 1
    heights = [min(height - 1 - last, len(panels[0][2]) + 3)] * (len(panels) - 1)
    heights.append(min(height - 1 - sum(heights), len(panels[-1][2]) + 3))
    boxes = [
        boxed(title, draw(rows[:own], width - 2), width, max(own, 2))
        for (title, draw, rows), own in zip(panels, heights, strict=True)
    ]
    return [heading, *(line for box in boxes for line in box)]
