"""The list of jobs and their runs."""

from collections.abc import Callable
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from orchestrator.board.widgets import STATE_STYLES, bar, fit, plain, sparkline
from orchestrator.core.formatting import MEGABYTE, counted, duration, number, size
from orchestrator.reports.names import short_names
from orchestrator.store.read.board import Glance
from orchestrator.store.read.status import JobStatus, RunStatus

Item = tuple[JobStatus, RunStatus | None]
_LEAST_NAME = 16
# In order of need: a column is shown if it fits after those before it.
_WIDTHS = {"STATE": 8, "PROGRESS": 13, "LATEST": 7, "BEST": 7, "QUEUE": 5, "BEHIND": 6, "TREND": 8}
_WIDTHS |= {"MEMORY": 6, "TIME": 6, "DONE": 5, "STEP": 8, "FAILED": 6, "SKIPPED": 7, "BEST AT": 8}
_ORDER = (
    "STATE",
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
_LEFT = ("STATE", "PROGRESS", "TREND")


@dataclass
class Columns:
    name: int
    widths: dict[str, int]
    # By track: its run's name, as short as it must be.
    names: dict[int, str]

    @classmethod
    def for_width(cls, width: int, items: list[Item]) -> "Columns":
        longest = max((cell_len(run.name) for _, run in items if run), default=0)
        name, widths = min(max(longest, _LEAST_NAME), max(_LEAST_NAME, width // 5)), {}
        spare = width - 2 - name
        for title, wanted in _WIDTHS.items():
            if spare > wanted:
                widths[title], spare = wanted, spare - wanted - 1
        growth = min(spare, max(0, longest - name))
        name, spare = name + growth, spare - growth
        for title, most in (("TREND", 32), ("PROGRESS", 30)):
            if title in widths:
                widths[title], spare = widths[title] + min(spare, most), spare - min(spare, most)
        names: dict[int, str] = {}
        for job in {job.name: job for job, _ in items}.values():
            short = short_names([run.name for run in job.runs], name + spare)
            names |= {run.track_id: short[run.name] for run in job.runs}
        return cls(name + spare, {title: widths[title] for title in _ORDER if title in widths}, names)

    def line(self, marker: Text, name: Text, cells: dict[str, Text]) -> Text:
        fitted = (
            fit(cells.get(title, Text()), width, right=title not in _LEFT) for title, width in self.widths.items()
        )
        return Text(" ").join([marker, fit(name, self.name), *fitted])

    def heading(self) -> Text:
        line = self.line(Text(" "), Text("RUN"), {title: Text(title) for title in self.widths})
        line.stylize("dim")
        return line


def run_state(job: JobStatus, run: RunStatus) -> str:
    if run.counts["running"]:
        return "running"
    if job.is_finished(run):
        return "finished"
    if job.state in ("paused", "held", "stopped"):
        return job.state
    return "queued" if run.counts["queued"] else "plateau" if run.early_stop else "waiting"


def _score(value: float) -> Text:
    text = number(value)
    return plain(text if len(text) <= _WIDTHS["LATEST"] else f"{value:.2g}", "bold red" if text == "NaN" else "")


def _count(value: int | None, style: str = "") -> Text:
    if value is None:
        return Text("-", "dim")
    return Text(str(value) if value < 10**6 else f"{value / 1e6:.3g}M", style if value else "dim")


def _progress(run: RunStatus, glance: Glance, width: int) -> Text:
    """The evaluation that runs, if it says how far it is; otherwise the run's backlog. The time is for the backlog."""
    total, still_open = sum(run.counts.values()), run.counts["queued"] + run.counts["running"]
    fraction = (total - still_open) / max(total, 1) if glance.fraction is None else glance.fraction
    left = "" if glance.seconds_left is None else duration(max(1, round(glance.seconds_left)))
    return Text.assemble(bar(fraction, width - 7, "green" if still_open else "dim"), " ", left)


def job_line(job: JobStatus, metric: str, marker: Text, width: int) -> Text:
    facts = [metric or job.summary.kind]
    if job.next_tick_in is not None and "next tick" not in (job.waiting_for or ""):
        facts.append(f"next tick {duration(max(1, round(job.next_tick_in)))}")
    if job.waiting_for and job.state != "held":
        facts.append(f"waiting for {job.waiting_for}")
    state = plain(job.state, STATE_STYLES.get(job.state, "dim"))
    return fit(
        Text.assemble(marker, plain(job.name, "bold"), "  ", state, plain("  " + " · ".join(facts), "dim")), width
    )


def remarks(job: JobStatus, run: RunStatus | None, glance: Glance) -> list[tuple[str, str]]:
    """In plain words, each with its style."""
    if run is None:
        held = [(f"waiting for {job.waiting_for}", "red")] if job.state == "held" else []
        return held + [(note, "yellow") for note in job.notes[:2]]
    found = [
        (glance.failure and f"{counted(run.counts['failed'], 'failure')}, last {glance.failure}", "red"),
        (glance.warning, "yellow"),
        (run.early_stop and f"early stop: {run.early_stop}", "magenta"),
        (len(job.runs) > 1 and run.waiting_for and f"waiting for {run.waiting_for}", "dim"),
    ]
    return [(text, style) for text, style in found if text]


def _run_line(job: JobStatus, run: RunStatus, glance: Glance, columns: Columns, selected: bool) -> Text:
    state = run_state(job, run)
    cells = {
        "STATE": plain(state, STATE_STYLES.get(state, "dim")),
        "PROGRESS": _progress(run, glance, columns.widths.get("PROGRESS", 7)),
        "QUEUE": _count(run.counts["queued"], "cyan"),
        "BEHIND": _count(glance.behind, "yellow"),
        "DONE": _count(run.counts["done"]),
        "FAILED": _count(run.counts["failed"], "red"),
        "SKIPPED": _count(run.counts["skipped"], "yellow"),
        "STEP": _count(glance.step),
        "BEST AT": _count(glance.best_step),
        "LATEST": _score(glance.trend[-1]) if glance.trend else _count(None),
        "BEST": _count(None) if glance.best is None else _score(glance.best),
        "TREND": sparkline(glance.trend, columns.widths.get("TREND", 1)),
        "MEMORY": Text(size(glance.rss_mb * MEGABYTE)) if glance.rss_mb else _count(None),
        "TIME": _count(None) if glance.seconds is None else Text(duration(glance.seconds)),
    }
    name = plain(columns.names[run.track_id], "reverse" if selected else "")
    return columns.line(Text("▶" if selected else " ", "bold"), name, cells)


def item_lines(
    item: Item, glance_at: Callable[[Item], Glance], columns: Columns, width: int, *, selected: bool, with_job: bool
) -> list[Text]:
    job, run = item
    glance, lines = glance_at(item), []

    def remark_lines(subject: RunStatus | None) -> list[Text]:
        return [fit(f"  └ {text}", width, style) for text, style in remarks(job, subject, glance)]

    if with_job:
        lines += [
            job_line(job, glance.metric, Text("▶ " if selected and run is None else ""), width),
            *remark_lines(None),
        ]
    if run:
        lines += [_run_line(job, run, glance, columns, selected), *remark_lines(run)]
    return lines
