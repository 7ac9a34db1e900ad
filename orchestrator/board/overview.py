"""Draws the board's list of jobs and their runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from orchestrator.board.widgets import STATE_STYLES, bar, fit, plain, sparkline
from orchestrator.core.formatting import MEGABYTE, counted, duration, number, size
from orchestrator.reports.names import short_names
from orchestrator.store.read.board import Glance
from orchestrator.store.read.status import JobStatus, RunStatus

# An item is what can be selected in the list: a job with one of its runs, or with None if it shows no run.
Item = tuple[JobStatus, RunStatus | None]
_LEAST_NAME_WIDTH = 16
# The most needed columns come first. A column is shown if it fits after those before it.
_WIDTHS = {
    "STATE": 10,
    "SAVED": 5,
    "PROGRESS": 13,
    "LATEST": 7,
    "BEST": 7,
    "QUEUE": 5,
    "TREND": 8,
    "BEHIND": 6,
    "MEMORY": 6,
    "TIME": 6,
    "DONE": 5,
    "STEP": 8,
    "FAILED": 6,
    "SKIPPED": 7,
    "BEST AT": 8,
}
# The columns are drawn from left to right in this order.
_ORDER = (
    "STATE",
    "SAVED",
    "PROGRESS",
    "QUEUE",
    "BEHIND",
    "DONE",
    "FAILED",
    "SKIPPED",
    "STEP",
    "LATEST",
    "BEST",
    "BEST AT",
    "TREND",
    "MEMORY",
    "TIME",
)
_LEFT_ALIGNED = ("STATE", "PROGRESS", "TREND")


@dataclass
class Columns:
    """The layout of the list at one width of the terminal."""

    name: int
    widths: dict[str, int]
    # This has each run's name by its track, shortened to fit the width `name`.
    names: dict[int, str]

    @classmethod
    def for_width(cls, width: int, items: list[Item]) -> "Columns":
        """Chooses the columns that fit. Spare room widens the names, then the trend, then the progress bar."""
        longest = max((cell_len(run.name) for _, run in items if run), default=0)
        name_width = max(_LEAST_NAME_WIDTH, min(longest, width // 5))
        spare = width - 2 - name_width
        widths = {}
        for title, wanted in _WIDTHS.items():
            if spare > wanted:
                widths[title] = wanted
                spare -= wanted + 1
        growth = min(spare, max(0, longest - name_width))
        name_width += growth
        spare -= growth
        for title, most in (("TREND", 32), ("PROGRESS", 30)):
            if title in widths:
                growth = min(spare, most)
                widths[title] += growth
                spare -= growth
        name_width += spare
        jobs = {job.name: job for job, _ in items}
        names: dict[int, str] = {}
        for job in jobs.values():
            short = short_names([run.name for run in job.runs], name_width)
            names |= {run.track_id: short[run.name] for run in job.runs}
        return cls(name_width, {title: widths[title] for title in _ORDER if title in widths}, names)

    def line(self, marker: Text, name: Text, cells: dict[str, Text]) -> Text:
        """Returns one line of the list, with those of the cells whose columns are shown."""
        parts = [marker, fit(name, self.name)]
        for title, width in self.widths.items():
            parts.append(fit(cells.get(title, Text()), width, right=title not in _LEFT_ALIGNED))
        return Text(" ").join(parts)

    def heading(self) -> Text:
        line = self.line(Text(" "), Text("RUN"), {title: Text(title) for title in self.widths})
        line.stylize("dim")
        return line


def run_state(job: JobStatus, run: RunStatus) -> str:
    """Returns the word for a run in the STATE column. An alert goes before whatever the run is doing."""
    if alert := job.gravest_alerts.get(run.name):
        return alert.kind
    if run.counts["running"]:
        return "running"
    if job.is_finished(run) or (run.has_ended and not run.counts["queued"] and not run.early_stop):
        return "finished"
    if job.state in ("paused", "held", "stopped"):
        return job.state
    if run.counts["queued"]:
        return "queued"
    return "plateau" if run.early_stop else "waiting"


def _score_cell(value: float) -> Text:
    text = number(value)
    style = "bold red" if text == "NaN" else ""
    if len(text) > _WIDTHS["LATEST"]:
        text = f"{value:.2g}"
    return plain(text, style)


def _count_cell(value: int | None, style: str = "") -> Text:
    if value is None:
        return Text("-", "dim")
    text = str(value) if value < 10**6 else f"{value / 1e6:.3g}M"
    return Text(text, style if value else "dim")


def _age_cell(seconds: float | None) -> Text:
    """Returns the age of a run's last checkpoint, in its largest unit."""
    if seconds is None:
        return _count_cell(None)
    for unit, length in (("d", 86_400), ("h", 3_600), ("m", 60)):
        if seconds >= 2 * length:
            return Text(f"{seconds // length:.0f}{unit}")
    return Text(f"{seconds // 1:.0f}s")


def _backlog_bar(run: RunStatus, width: int) -> Text:
    """Returns a bar that only scores fill. Failures and skipped checkpoints have marks of their own."""
    counts = run.counts
    total = max(sum(counts.values()), 1)
    still_open = counts["queued"] + counts["running"]
    parts = Text()
    for count, mark, style in (
        (counts["failed"], "✕", "red"),
        (still_open, "┄", "dim"),
        (counts["skipped"] + counts["cancelled"], "·", "yellow"),
    ):
        parts.append(mark * min(math.ceil(width * count / total), width - len(parts)), style)
    rest = width - len(parts)
    return Text.assemble(
        ("━" * rest, "green" if still_open else "dim") if counts["done"] else ("┄" * rest, "dim"), parts
    )


def _progress_cell(job: JobStatus, run: RunStatus, glance: Glance, width: int) -> Text:
    """Returns a progress bar, and the time that the run's backlog will take.

    The bar shows the running evaluation if that says how far it is, and otherwise the backlog. A run in trouble with
    nothing left to score has no bar, which would be full.
    """
    alert = job.gravest_alerts.get(run.name)
    if alert and not (run.counts["queued"] or run.counts["running"] or run.counts["failed"]):
        return Text("" if alert.step is None else f"since {_count_cell(alert.step)}", "red")
    time_left = "" if glance.seconds_left is None else duration(max(1, round(glance.seconds_left)))
    drawn = _backlog_bar(run, width - 7) if glance.fraction is None else bar(glance.fraction, width - 7, "green")
    return Text.assemble(drawn, " ", time_left)


def _job_line(job: JobStatus, metric: str, marker: Text, width: int) -> Text:
    """Returns the line above a job's runs: its name, its state, its metric and what it waits for."""
    facts = [metric or job.summary.kind]
    if job.next_tick_in is not None and "next tick" not in (job.waiting_for or ""):
        facts.append(f"next tick {duration(max(1, round(job.next_tick_in)))}")
    if job.waiting_for and job.state != "held":
        facts.append(f"waiting for {job.waiting_for}")
    state = plain(job.state, STATE_STYLES.get(job.state, "dim"))
    line = Text.assemble(marker, plain(job.name, "bold"), "  ", state, plain("  " + " · ".join(facts), "dim"))
    return fit(line, width)


def job_remarks(job: JobStatus) -> list[tuple[str, str]]:
    """Returns the remarks that are shown under a job, each with its style."""
    remarks = []
    if job.state == "held":
        remarks.append((f"waiting for {job.waiting_for}", "red"))
    return remarks + [(note, "yellow") for note in job.notes[:3]]


def run_remarks(job: JobStatus, run: RunStatus, glance: Glance) -> list[tuple[str, str]]:
    """Returns the remarks that are shown under a run, each with its style."""
    remarks = []
    if glance.failure:
        remarks.append((f"{counted(run.counts['failed'], 'failure')}, last {glance.failure}", "red"))
    if glance.warning:
        remarks.append((glance.warning, "yellow"))
    if run.early_stop:
        remarks.append((f"early stop: {run.early_stop}", "magenta"))
    if len(job.runs) > 1 and run.waiting_for:
        remarks.append((f"waiting for {run.waiting_for}", "dim"))
    return remarks


def _remark_lines(remarks: list[tuple[str, str]], width: int) -> list[Text]:
    return [fit(f"  └ {text}", width, style) for text, style in remarks]


def _run_line(job: JobStatus, run: RunStatus, glance: Glance, columns: Columns, selected: bool) -> Text:
    state = run_state(job, run)
    if glance.has_failed_last and state in ("waiting", "finished", "plateau"):
        state = "failed"
    cells = {
        "STATE": plain(state, STATE_STYLES.get(state, "dim")),
        "SAVED": _age_cell(glance.age),
        "PROGRESS": _progress_cell(job, run, glance, columns.widths.get("PROGRESS", 7)),
        "QUEUE": _count_cell(run.counts["queued"], "cyan"),
        "BEHIND": _count_cell(glance.behind, "yellow"),
        "DONE": _count_cell(run.counts["done"]),
        "FAILED": _count_cell(run.counts["failed"], "red"),
        "SKIPPED": _count_cell(run.counts["skipped"], "yellow"),
        "STEP": _count_cell(glance.step),
        "BEST AT": _count_cell(glance.best_step),
        "LATEST": _score_cell(glance.trend[-1]) if glance.trend else _count_cell(None),
        "BEST": _count_cell(None) if glance.best is None else _score_cell(glance.best),
        "TREND": sparkline(glance.trend, columns.widths.get("TREND", 1)),
        "MEMORY": Text(size(glance.rss_mb * MEGABYTE)) if glance.rss_mb else _count_cell(None),
        "TIME": _count_cell(None) if glance.seconds is None else Text(duration(glance.seconds)),
    }
    name = plain(columns.names[run.track_id], "reverse" if selected else "")
    return columns.line(Text("▶" if selected else " ", "bold"), name, cells)


def item_lines(
    item: Item,
    glance_at: Callable[[Item], Glance],
    columns: Columns,
    width: int,
    *,
    selected: bool,
    with_job: bool,
    with_remarks: bool = True,
) -> list[Text]:
    """Returns the line of an item's run and its remarks, after those of its job if `with_job` is set."""
    job, run = item
    glance = glance_at(item)
    lines = []
    if with_job:
        marker = Text("▶ " if selected and run is None else "")
        lines.append(_job_line(job, glance.metric, marker, width))
        lines += _remark_lines(job_remarks(job), width)
    if run:
        lines.append(_run_line(job, run, glance, columns, selected))
        if with_remarks:
            lines += _remark_lines(run_remarks(job, run, glance), width)
    return lines
