"""Draws what stands around every view of the board: the header with its alerts, and the footer."""

import textwrap

from rich.text import Text

from orchestrator.board.widgets import fit, plain
from orchestrator.config.alert_kinds import ALERT_KINDS
from orchestrator.core.formatting import counted, printable
from orchestrator.reports.names import short_names
from orchestrator.store.connection.lock import DaemonState
from orchestrator.store.read.status import COUNTED, JobStatus

_MESSAGE_WIDTH = 30
_NAME_WIDTH = 24
# On a narrow terminal hints are dropped in this order, which starts with the keys that anyone would try.
_DROPPED_FIRST = ("↑↓", "f", "L", "y", "r", "c", "o", "s", "/", "←→", "enter")


def wrapped(text: str, width: int, style: str, max_lines: int | None = None) -> list[Text]:
    return [fit(part, width, style) for part in textwrap.wrap(text, max(width, 20), max_lines=max_lines)]


def header(daemon: DaemonState, jobs: list[JobStatus], width: int) -> list[Text]:
    """Returns a line with the daemon's health and the counts of all jobs, and under it the daemon's troubles."""
    if daemon.running:
        health = Text(f"● daemon {daemon.pid}", "green")
    elif daemon.died:
        health = Text("✕ the daemon has died", "bold red")
    else:
        health = Text("○ no daemon is running", "yellow")
    totals = []
    for state in COUNTED:
        total = sum(job.counts[state] for job in jobs)
        if total or state == "done":
            totals.append(Text(f"{total} {state}", "red" if state == "failed" else ""))
    if alerts := sum(len(job.alerts) for job in jobs):
        totals.append(Text.assemble((counted(alerts, "alert"), "bold red"), (" (a)", "dim")))
    lines = [fit(Text.assemble(("orchestrator  ", "bold"), health, "  ", Text(" · ").join(totals)), width)]
    troubles = list(daemon.troubles)
    if daemon.died:
        troubles.append("`orchestrator start` takes up where it left off")
    for trouble in troubles:
        lines += wrapped(trouble, width, "red", max_lines=2)
    return lines


def alert_lines(jobs: list[JobStatus], width: int, most: int) -> list[Text]:
    """Returns up to `most` lines of the gravest alerts. Each gets two if there is room for that."""
    named = []
    for job in jobs:
        names = short_names([run.name for run in job.runs], _NAME_WIDTH) if job.alerts else {}
        named += [(names.get(alert.run, alert.run), alert) for alert in job.alerts]
    named.sort(key=lambda pair: ALERT_KINDS.index(pair[1].kind))
    lines_each = 2 if 2 * len(named) <= most else 1
    lines = []
    for name, alert in named[:most]:
        first, *rest = textwrap.wrap(printable(f"! {name}: {alert.message}"), max(width - 2, 20))
        parts = [first, "  " + " ".join(rest)] if rest and lines_each > 1 else [" ".join([first, *rest])]
        lines += [fit(part, width, "bold red") for part in parts]
    return lines


def footer(hints: dict[str, str], width: int, *, message: str = "", place: str = "") -> Text:
    """Returns the last line: the hints that fit, and a message or else the selection's place."""
    hints = dict(hints)
    room = width + 2 - (_MESSAGE_WIDTH if message else 0)
    for dropped in _DROPPED_FIRST:
        if sum(len(key) + len(action) + 3 for key, action in hints.items()) > room:
            hints.pop(dropped, None)
    line = Text("  ").join(Text.assemble((key, "bold cyan"), " ", plain(action)) for key, action in hints.items())
    if message:
        note = plain(f"  {message}", "yellow")
    else:
        note = plain(f"  {place}" if line.cell_len + len(place) + 2 <= width else "", "dim")
    return fit(Text.assemble(line, fit(note, width - line.cell_len, right=True)), width)
