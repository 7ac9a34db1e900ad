"""Draws the board's pages of text, which scroll: the help, the alerts, and a run's log and failures."""

import textwrap
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from rich.text import Text

from orchestrator.board.widgets import LEVEL_STYLES, fit, plain
from orchestrator.core.formatting import printable
from orchestrator.store.connection.reader import Reader
from orchestrator.store.read import board
from orchestrator.store.read.status import JobStatus, RunStatus

_KEYS = {
    "↑ ↓  j k": "select a run, or scroll a page of text",
    "PgUp PgDn  g G": "move by a page, or to the first or the last",
    "enter": "open the selected run",
    "esc": "go back to the list, or drop its filter",
    "/": "filter by the name or the state of a run, or its job's name",
    "s": "sort by rank, and back",
    "← →  h l  tab": "show other curves, the trainer's own among them",
    "y": "switch the charts to a log scale, and back",
    "o": "overlay the runs' curves",
    "b": "switch the overlay between settings with bands, and runs",
    "c": "show the run's weakest classes and slices",
    "a": "read all alerts",
    "L": "read the run's whole log",
    "f": "read the run's failures",
    "p": "pause or resume the job",
    "r": "retry the job's failed evaluations",
    "?": "show this help",
    "q": "quit",
}


class Paragraph(NamedTuple):
    """A text that is wrapped beside its margin."""

    margin: str
    text: str
    style: str = ""


def help_page() -> list[Paragraph]:
    return [Paragraph(f" {key:16}", action) for key, action in _KEYS.items()]


def alerts_page(jobs: list[JobStatus]) -> list[Paragraph]:
    paragraphs = []
    for job in jobs:
        for alert in job.alerts:
            paragraphs.append(Paragraph(" ", f"{alert.run}  {alert.kind}  in the job {job.name}", "bold red"))
            paragraphs.append(Paragraph("   ", alert.message))
    return paragraphs or [Paragraph(" ", "no alert stands", "dim")]


def log_page(db: Reader, run: RunStatus) -> list[Paragraph]:
    """Returns the lines that the run's evaluations have logged, under the name of each one's checkpoint."""
    paragraphs = []
    last_checkpoint = None
    for checkpoint, at, level, message in board.whole_log(db, run):
        if checkpoint != last_checkpoint:
            paragraphs.append(Paragraph("", checkpoint, "bold"))
            last_checkpoint = checkpoint
        clock = datetime.fromisoformat(at).astimezone().strftime(" %H:%M:%S ")
        paragraphs.append(Paragraph(clock, message, LEVEL_STYLES.get(level, "")))
    return paragraphs or [Paragraph(" ", "nothing logged", "dim")]


def failures_page(db: Reader, run: RunStatus) -> list[Paragraph]:
    paragraphs = []
    for evaluation_id, checkpoint, reason in board.failures(db, run):
        paragraphs.append(Paragraph(" ", f"{checkpoint}  (id {evaluation_id})", "bold"))
        paragraphs.append(Paragraph("   ", reason, "red"))
    return paragraphs or [Paragraph(" ", "no evaluation has failed", "dim")]


def _lines_of(paragraph: Paragraph, width: int) -> list[Text]:
    margin = paragraph.margin
    parts = textwrap.wrap(printable(paragraph.text), max(width - len(margin), 10)) or [""]
    margins = [margin, *[" " * len(margin)] * (len(parts) - 1)]
    return [
        fit(Text.assemble((before, "cyan"), plain(part, paragraph.style)), width)
        for before, part in zip(margins, parts, strict=True)
    ]


def _count_that_fits(paragraphs: Iterable[Paragraph], width: int, height: int) -> int:
    """Returns how many of the paragraphs fit in the height, and at least one."""
    count = 0
    for paragraph in paragraphs:
        height -= len(_lines_of(paragraph, width))
        if height < 0:
            break
        count += 1
    return max(count, 1)


def scrolled(paragraphs: list[Paragraph], top: int, width: int, height: int) -> tuple[list[Text], int]:
    """Draws the paragraphs from the one at `top` on, and returns the lines with `top` held within the page.

    Only those in view are wrapped, so a long log costs little.
    """
    last_top = len(paragraphs) - _count_that_fits(reversed(paragraphs), width, height)
    top = max(0, min(top, last_top))
    lines = [line for paragraph in paragraphs[top : top + height] for line in _lines_of(paragraph, width)]
    return lines[:height], top
