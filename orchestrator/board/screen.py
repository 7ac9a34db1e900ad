"""Puts a whole frame of the board together, and handles its keys. It needs no terminal."""

import os
import textwrap
import time
from collections.abc import Callable
from functools import partial

from rich.text import Text

from orchestrator.board import pages
from orchestrator.board.detail import detail_lines
from orchestrator.board.overview import Columns, Item, item_lines, job_remarks, run_remarks
from orchestrator.board.widgets import fit, plain
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import StateDir
from orchestrator.store.connection.lock import DaemonState, daemon_state
from orchestrator.store.connection.reader import Reader, note_on_age, open_database
from orchestrator.store.read import leaderboard
from orchestrator.store.read.board import Glance, detail_of, read_glance
from orchestrator.store.read.status import COUNTED, JobStatus, RunStatus, read_jobs

_MESSAGE_SECONDS = 5.0
_MESSAGE_WIDTH = 30
_LEAST_PREVIEW_HEIGHT = 8
_VIEWS = {"enter": "run", "o": "overlay", "c": "classes", "escape": "list"}
_MOVES = {"up": -1, "k": -1, "down": 1, "j": 1, "home": -(10**9), "g": -(10**9), "end": 10**9, "G": 10**9}


def _wrapped(text: str, width: int, style: str, max_lines: int | None = None) -> list[Text]:
    return [fit(part, width, style) for part in textwrap.wrap(text, max(width, 20), max_lines=max_lines)]


def _header(daemon: DaemonState, jobs: list[JobStatus], width: int) -> list[Text]:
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
    lines = [fit(Text.assemble(("orchestrator  ", "bold"), health, "  ", Text(" · ").join(totals)), width)]
    troubles = list(daemon.troubles)
    if daemon.died:
        troubles.append("`orchestrator start` takes up where it left off")
    for trouble in troubles:
        lines += _wrapped(trouble, width, "red", max_lines=2)
    return lines


def _items_of(jobs: list[JobStatus]) -> list[Item]:
    """Returns an item for each run, and one for each job that shows no run."""
    items: list[Item] = []
    for job in jobs:
        if job.runs:
            items += [(job, run) for run in job.runs]
        else:
            items.append((job, None))
    return items


def _names_of(item: Item) -> tuple[str, str | None]:
    """Returns the names of an item's job and run, by which it is known from one frame to the next."""
    job, run = item
    return job.name, run.name if run else None


class Screen:
    """The board's view, selection and scrolling. Each frame is read afresh from the database.

    `control` is called with an action and a job's name when a key asks to pause, resume or retry.
    """

    def __init__(self, state: StateDir, control: Callable[[str, str], None], quit_label: str = "quit") -> None:
        self._state = state
        self._control = control
        self._quit_label = quit_label
        self._items: list[Item] = []
        # These are the indices of the selected item and of the first item in view.
        self._selected = 0
        self._top = 0
        self._first_panel = 0
        self._items_per_page = 1
        self._view = "list"
        self._is_sorted = False
        self._is_reordered = False
        self._message = ""
        self._message_at = 0.0

    def tell(self, message: str) -> None:
        """Shows a message in the footer for a few seconds."""
        self._message = message
        self._message_at = time.monotonic()

    def press(self, key: str) -> None:
        """Handles a key, which is a character or a name such as "up". An unknown key does nothing."""
        moves = _MOVES | {"pageup": -self._items_per_page, "pagedown": self._items_per_page}
        self._selected = max(0, min(self._selected + moves.get(key, 0), len(self._items) - 1))
        if view := _VIEWS.get(key):
            self._view = "list" if view == self._view else view
            self._first_panel = 0
        elif key == "s":
            self._is_sorted = not self._is_sorted
            self._is_reordered = True
        elif key in ("left", "h"):
            self._first_panel -= 1
        elif key in ("right", "l", "tab"):
            self._first_panel += 1
        elif key in ("p", "r") and self._items:
            job, _ = self._items[self._selected]
            if key == "r":
                self._control("retry", job.name)
            else:
                self._control("resume" if job.state == "paused" else "pause", job.name)

    def frame(self, width: int, height: int) -> list[Text]:
        """Returns the lines that fill a terminal of that size. If the database cannot be read, they say why."""
        daemon = daemon_state(self._state)
        try:
            with open_database(self._state) as db:
                jobs = read_jobs(db, is_alive=daemon.running)
                lines = _header(daemon, jobs, width)
                if age := note_on_age(self._state):
                    lines.append(fit(age, width, "yellow"))
                for job in jobs:
                    job.runs = self._shown_runs(db, job)
                self._replace_items(_items_of(jobs))
                if self._items:
                    lines += self._body(db, width, height - len(lines) - 1)
        except OrchestratorError as error:
            lines = _header(daemon, [], width) + _wrapped(str(error), width, "dim")
        padding = [fit("", width)] * (height - 1 - len(lines))
        return [*lines[: height - 1], *padding, self._footer(width)]

    def _shown_runs(self, db: Reader, job: JobStatus) -> list[RunStatus]:
        """Returns the runs that are watched or have open evaluations, by rank if the list is sorted."""
        runs = [run for run in job.runs if not run.is_unwatched or run.counts["queued"] or run.counts["running"]]
        ranking = leaderboard.ranking_of(db, job.name) if self._is_sorted else None
        return sorted(runs, key=pages.leaderboard_order(db, job.name, ranking))

    def _replace_items(self, items: list[Item]) -> None:
        """Takes a new list of items, and keeps the same run selected, since new runs may sort above it.

        After the order was switched, the job's first run is selected instead.
        """
        names = [_names_of(item) for item in items]
        chosen = _names_of(self._items[self._selected]) if self._items else None
        if chosen and self._is_reordered:
            job_name, _ = chosen
            chosen = next((name for name in names if name[0] == job_name), chosen)
        self._is_reordered = False
        if chosen in names:
            self._selected = names.index(chosen)
        else:
            self._selected = max(0, min(self._selected, len(items) - 1))
        self._items = items

    def _body(self, db: Reader, width: int, height: int) -> list[Text]:
        """Draws the current view, which lies between the header and the footer."""
        glances: dict[int, Glance] = {}

        def glance(item: Item) -> Glance:
            job, run = item
            if run is None:
                return Glance()
            if run.track_id not in glances:
                glances[run.track_id] = read_glance(db, job, run)
            return glances[run.track_id]

        columns = Columns.for_width(width, self._items)
        render = partial(item_lines, glance_at=glance, columns=columns, width=width)
        item = self._items[self._selected]
        job, run = item
        if run and self._view == "overlay":
            colour = not os.environ.get("NO_COLOR")
            return pages.overlay(db, job, run, self._first_panel, (width, height), colour=colour)
        lines = [columns.heading()]
        if run and self._view == "classes":
            lines.append(render(item, selected=True, with_job=False)[0])
            return lines + pages.classes_and_slices(db, job, run, (width, height - len(lines)))
        if self._view == "run":
            # The list's remarks are cut to one line, so they are dropped here and wrapped instead.
            lines += [line for line in render(item, selected=True, with_job=True) if "└" not in line.plain[:3]]
            remarks = job_remarks(job)
            if run:
                remarks += run_remarks(job, run, glance(item))
            for text, style in remarks:
                lines += _wrapped(text, width, style, max_lines=3)
        else:
            # On a large terminal a long list still leaves room for the selected run's curves.
            list_height = height - 1 if height < 36 else height * 2 // 3
            lines += self._list_lines(render, list_height)
        room = height - len(lines)
        if run and (self._view == "run" or room >= _LEAST_PREVIEW_HEIGHT):
            lines += detail_lines(detail_of(db, run), glance(item).metric, width, room, self._first_panel)
        return lines

    def _list_lines(self, render: Callable[..., list[Text]], height: int) -> list[Text]:
        """Scrolls until the selected item is in view, and draws the items in view. Only their runs are read."""
        items = self._items
        self._top = max(0, min(self._top, self._selected), self._selected - height + 1)
        while True:
            lines: list[Text] = []
            last_shown = self._top - 1
            for index in range(self._top, len(items)):
                with_job = index == self._top or items[index][0] is not items[index - 1][0]
                block = render(items[index], selected=index == self._selected, with_job=with_job)
                if lines and len(lines) + len(block) > height:
                    break
                lines += block
                last_shown = index
            if last_shown >= self._selected:
                self._items_per_page = max(1, last_shown - self._top)
                return lines
            self._top += 1

    def _key_hints(self) -> dict[str, str]:
        """Returns what each key does in the current view."""
        if self._view == "list":
            sort_label = "unsort" if self._is_sorted else "sort"
            hints = {"↑↓": "move", "enter": "open", "s": sort_label, "o": "overlay", "c": "classes"}
        elif self._view == "classes":
            hints = {"↑↓": "move", "esc": "back"}
        else:
            hints = {"↑↓": "move", "←→": "metric", "esc": "back"}
        is_paused = bool(self._items) and self._items[self._selected][0].state == "paused"
        return hints | {"p": "resume" if is_paused else "pause", "r": "retry", "q": self._quit_label}

    def _footer(self, width: int) -> Text:
        """Returns the last line: the hints that fit, and a recent message or else the selection's position."""
        hints = self._key_hints()
        has_message = time.monotonic() - self._message_at < _MESSAGE_SECONDS
        # On a narrow terminal hints are dropped in this order, which starts with the keys that anyone would try.
        if has_message:
            droppable = ["↑↓", "s", "o", "c", "r"]
            room = width + 2 - _MESSAGE_WIDTH
        else:
            droppable = ["↑↓", "r", "c", "o", "s"]
            room = width + 2
        for dropped in droppable:
            if sum(len(key) + len(action) + 3 for key, action in hints.items()) > room:
                hints.pop(dropped, None)
        line = Text("  ").join(Text.assemble((key, "bold cyan"), " ", action) for key, action in hints.items())
        if has_message:
            note = plain(f"  {self._message}", "yellow")
        else:
            place = f"  {self._selected + 1} of {len(self._items)}" if self._items else ""
            note = Text(place if line.cell_len + len(place) <= width else "", "dim")
        return fit(Text.assemble(line, fit(note, width - line.cell_len, right=True)), width)
