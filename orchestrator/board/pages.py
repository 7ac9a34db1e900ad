"""Draws two of the board's pages: the overlay of several runs' curves, and a run's classes and slices."""

from collections.abc import Callable
from typing import NamedTuple

from rich.text import Text

from orchestrator.analysis.settings import Setting
from orchestrator.board.widgets import bar, boxed, fit, plain, side_by_side, split_evenly
from orchestrator.config.ranking import Ranking
from orchestrator.core.formatting import counted, interval, metric_label, number
from orchestrator.reports.names import short_names
from orchestrator.reports.study import settings_of, study_of
from orchestrator.reports.terminal_charts import COLOURS, Series, line_chart, symbol
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import board, evaluations, example_records, leaderboard, weakest
from orchestrator.store.read.status import JobStatus, RunStatus, newest

_LEGEND_WIDTH = 38


def leaderboard_order(db: Reader, job: str, ranking: Ranking | None) -> Callable[[RunStatus], int]:
    """Returns a key that sorts runs by their place on the leaderboard. Runs that have no place come last."""
    leaders = leaderboard.leaders(db, job, ranking) if ranking else []
    places = {leader.run: place for place, leader in enumerate(leaders)}
    return lambda run: places.get(run.name, len(places))


class _Overlaid(NamedTuple):
    """The curves of an overlay by their names, with the edges of their bands if they are of settings."""

    lines: dict[str, Series]
    selected: str
    # This says how many are drawn, out of how many.
    share: str
    edges: tuple[tuple[Series, Series], ...] = ()


def _runs_overlaid(
    db: Reader, job: JobStatus, selected: RunStatus, metric: tuple[str, str], ranking: Ranking | None
) -> _Overlaid:
    by_place = leaderboard_order(db, job.name, ranking)
    others = sorted((run for run in job.runs if run is not selected), key=by_place)
    runs = sorted([selected, *others[: len(COLOURS) - 1]], key=by_place)
    lines = {run.name: tuple(board.scores_by_step(db, run).get(metric, ())) for run in runs}
    return _Overlaid(lines, selected.name, f"{len(runs)} of {counted(len(job.runs), 'run')}")


def _settings_overlaid(
    db: Reader, job: JobStatus, selected: RunStatus, metric: tuple[str, str], settings: list[Setting]
) -> _Overlaid:
    """Returns the bands of the selected run's setting and of the first others."""
    # This imports NumPy, which a board without a study does without.
    from orchestrator.reports.series import edges_of, mean_line, setting_bands

    own = next(setting for setting in settings if selected.name in setting.runs)
    others = [setting for setting in settings if setting is not own][: len(COLOURS) - 1]
    chosen = [setting for setting in settings if setting is own or setting in others]
    names = {name for setting in chosen for name in setting.runs}
    by_run = {run.name: board.scores_by_step(db, run).get(metric, []) for run in job.runs if run.name in names}
    bands = setting_bands(chosen, by_run)
    lines = {label: tuple(mean_line(band)) for label, band in bands.items()}
    (own_label,) = setting_bands([own], by_run)
    count = f"{len(bands)} of {counted(len(settings), 'setting')}, lowest to highest run"
    return _Overlaid(lines, own_label, count, tuple(map(edges_of, bands.values())))


def _ranked_settings(db: Reader, job: str, ranking: Ranking | None) -> list[Setting]:
    """Returns the job's settings, the best first, or none unless one of them has several runs."""
    settings = settings_of(db, job).settings
    if all(len(setting.runs) == 1 for setting in settings):
        return []
    return study_of(db, job, ranking).settings if ranking else settings


def overlay(
    db: Reader,
    job: JobStatus,
    selected: RunStatus,
    metric_turn: int,
    size: tuple[int, int],
    *,
    colour: bool,
    log_scale: bool,
    with_bands: bool = True,
) -> list[Text]:
    """Draws one metric of the selected run and of the best other runs in one chart, with a legend.

    `metric_turn` counts through the run's metrics, from the one that ranks the job. With `with_bands`, a job that has
    several seeds of some setting shows its settings instead.
    """
    width, height = size
    ranking = leaderboard.ranking_of(db, job.name)
    selected_scores = board.scores_by_step(db, selected)
    if not selected_scores:
        return [fit(" it has no scores yet", width, "dim")]
    ranked_metric = (ranking.dataset, ranking.metric) if ranking else None
    metrics = sorted(selected_scores, key=lambda metric: metric != ranked_metric)
    metric = metrics[metric_turn % len(metrics)]
    settings = _ranked_settings(db, job.name, ranking) if with_bands else []
    if settings:
        shown = _settings_overlaid(db, job, selected, metric, settings)
    else:
        shown = _runs_overlaid(db, job, selected, metric, ranking)

    columns = max(1, width // _LEGEND_WIDTH)
    entry_width = width // columns
    names = short_names(shown.lines if shown.edges else [run.name for run in job.runs], entry_width - 14)
    entries = []
    for index, (label, points) in enumerate(shown.lines.items()):
        swatch = (symbol(index, colour=colour) * 2 + " ", COLOURS[index])
        name = plain(names[label], "reverse" if label == shown.selected else "")
        latest = f" {number(points[-1][1])}" if points else ""
        entries.append(fit(Text.assemble(swatch, name, (latest, "dim")), entry_width))
    legend = [Text().join(entries[start : start + columns]) for start in range(0, len(entries), columns)]

    chart_height = max(height - len(legend), 5)
    series = tuple(shown.lines.values())
    chart = line_chart(
        series, width - 2, chart_height - 2, colour=colour, frame=False, log_scale=log_scale, edges=shown.edges
    )
    chart_lines = [Text.from_ansi(line) for line in chart.splitlines()]
    title = f"{job.name}: {metric_label(*metric)} by step · {shown.share}"
    if log_scale:
        title = f"log y · {title}"
    return boxed(title, chart_lines, width, chart_height) + legend


def _table_line(name: object, cells: list[tuple[str, int]], width: int, style: str = "") -> Text:
    """Returns a line of a table. Each cell is a text and its width, and the name takes the width that is left."""
    name_width = width - sum(size + 1 for _, size in cells)
    fitted = [fit(text, size, style, right=True) for text, size in cells]
    return Text(" ").join([fit(str(name), name_width, style), *fitted])


def _class_lines(rows: list[dict], width: int) -> list[Text]:
    """Returns a table of classes, with a bar for each one's F1."""
    sizes = {"examples": 8, "precision": 9, "recall": 6, "f1": 6}
    bar_width = min(20, max(0, width - 58))
    lines = [_table_line("class", [*sizes.items(), ("", bar_width)], width, "dim")]
    for row in rows:
        cells = [(f"{row[key]:.6g}" if key == "examples" else f"{row[key]:.3f}", size) for key, size in sizes.items()]
        figures = _table_line(row["class"], cells, width - bar_width - 1)
        lines.append(Text(" ").join([figures, bar(row["f1"], bar_width, "cyan")]))
    return lines


def _slice_lines(rows: list[dict], width: int) -> list[Text]:
    """Returns a table of slices, in which the small ones are dimmed."""
    headings = [(rows[0]["metric"], 9), ("95% interval", 18), ("examples", 8), ("", 5)]
    lines = [_table_line("slice", headings, width, "dim")]
    for row in rows:
        cells = [
            (number(row["value"]), 9),
            (interval(row["low"], row["high"]), 18),
            (str(row["examples"]), 8),
            ("small" if row["small"] else "", 5),
        ]
        lines.append(_table_line(row["slice"], cells, width, "dim" if row["small"] else ""))
    return lines


class _Table(NamedTuple):
    """A table of classes or of slices, with the function that draws its rows at a given width."""

    title: str
    draw: Callable[[list[dict], int], list[Text]]
    rows: list[dict]

    @property
    def full_height(self) -> int:
        """The height that its rows, its heading and its frame need."""
        return len(self.rows) + 3


def _tables_side_by_side(tables: list[_Table], width: int, height: int) -> list[Text]:
    boxes = []
    for table, box_width in zip(tables, split_evenly(width, len(tables)), strict=True):
        lines = table.draw(table.rows[: height + 1], box_width - 2)
        boxes.append(boxed(table.title, lines, box_width, height))
    return side_by_side(boxes)


def _tables_stacked(tables: list[_Table], width: int, height: int) -> list[Text]:
    """Draws one table, or two above each other. The second is sure of up to half of the height."""
    heights = []
    if len(tables) > 1:
        reserved = min(tables[-1].full_height, height // 2)
        heights.append(min(height - reserved, tables[0].full_height))
    heights.append(min(height - sum(heights), tables[-1].full_height))
    lines = []
    for table, box_height in zip(tables, heights, strict=True):
        lines += boxed(table.title, table.draw(table.rows[:box_height], width - 2), width, max(box_height, 2))
    return lines


def classes_and_slices(db: Reader, job: JobStatus, run: RunStatus, size: tuple[int, int]) -> list[Text]:
    """Draws the weakest classes and slices of a run's best checkpoint, or of its latest where nothing is ranked."""
    width, height = size
    ranking = leaderboard.ranking_of(db, job.name)
    leaders = leaderboard.leaders(db, job.name, ranking) if ranking else []
    ids = [leader.evaluation_id for leader in leaders if leader.run == run.name]
    ids += [row["id"] for row in newest(db, run.track_id, "done")]
    datasets = example_records.datasets_of(db, ids[0]) if ids else []
    if not datasets:
        return [fit(" it has no record of classes or slices", width, "dim")]
    evaluation = evaluations.by_id(db, ids[0])
    dataset = ranking.dataset if ranking and ranking.dataset in datasets else datasets[0]

    tables = []
    if classes := weakest.classes(db, evaluation.id, dataset):
        tables.append(_Table(f"{len(classes)} classes, the weakest first", _class_lines, classes))
    if slices := weakest.slices(db, evaluation, dataset):
        tables.append(_Table(f"{counted(len(slices), 'slice')}, the weakest first", _slice_lines, slices))
    title = f" {evaluation.checkpoint}, its {'best' if ranking else 'latest'}"
    if dataset != "default":
        title += f", on {dataset}"
    heading = fit(title, width, "bold")
    if not tables:
        return [heading, fit(" it has no classes, and its job no `slices`", width, "dim")]
    if width >= 120:
        return [heading, *_tables_side_by_side(tables, width, height - 1)]
    return [heading, *_tables_stacked(tables, width, height - 1)]
