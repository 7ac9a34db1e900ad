"""A whole frame of the board, and what the keys do to it. It needs no terminal."""

import os
import textwrap
import time
from collections.abc import Callable
from functools import partial

from rich.text import Text

from orchestrator.board import pages
from orchestrator.board.detail import detail_lines
from orchestrator.board.overview import Columns, Item, item_lines, remarks
from orchestrator.board.widgets import fit, plain
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import StateDir
from orchestrator.store.connection.lock import DaemonState, daemon_state
from orchestrator.store.connection.reader import Reader, note_on_age, open_database
from orchestrator.store.read import leaderboard
from orchestrator.store.read.board import Glance, detail_of, glance_at
from orchestrator.store.read.status import COUNTED, JobStatus, RunStatus, read_jobs

_MESSAGE_SECONDS = 5.0
_LEAST_PREVIEW_HEIGHT = 8
_VIEWS = {"enter": "run", "o": "overlay", "c": "classes", "escape": "list"}
_MOVES = {"up": -1, "k": -1, "down": 1, "j": 1, "home": -(10**9), "g": -(10**9), "end": 10**9, "G": 10**9}


def _header(daemon: DaemonState, jobs: list[JobStatus], width: int) -> list[Text]:
    if daemon.running:
        health = Text(f"● daemon {daemon.pid}", "green")
    else:
        health = Text("✕ the daemon has died", "bold red") if daemon.died else Text("○ no daemon is running", "yellow")
    totals = {state: sum(job.counts[state] for job in jobs) for state in COUNTED}
    shown = (
        Text(f"{n} {state}", "red" if state == "failed" else "") for state, n in totals.items() if n or state == "done"
    )
    line = Text.assemble(("orchestrator  ", "bold"), health, "  ", Text(" · ").join(shown))
    troubles = [*daemon.troubles, *(["`orchestrator start` takes up where it left off"] if daemon.died else [])]
    wrapped = [part for trouble in troubles for part in textwrap.wrap(trouble, max(width, 20), max_lines=2)]
    return [fit(line, width), *(fit(part, width, "red") for part in wrapped)]


class Screen:
    def __init__(self, state: StateDir, control: Callable[[str, str], None], quit_label: str = "quit") -> None:
        self._state, self._control, self._quit_label = state, control, quit_label
        self._items: list[Item] = []
        self._selected = self._top = self._first_panel = 0
        self._page = 1
        self._view, self._is_sorted, self._is_reordered = "list", False, False
        self._message, self._message_at = "", 0.0

    def tell(self, message: str) -> None:
        self._message, self._message_at = message, time.monotonic()

    def press(self, key: str) -> None:
        move = (_MOVES | {"pageup": -self._page, "pagedown": self._page}).get(key, 0)
        self._selected = max(0, min(self._selected + move, len(self._items) - 1))
        if view := _VIEWS.get(key):
            self._view, self._first_panel = "list" if view == self._view else view, 0
        elif key == "s":
            self._is_sorted, self._is_reordered = not self._is_sorted, True
        elif key in ("left", "h", "right", "l", "tab"):
            self._first_panel += -1 if key in ("left", "h") else 1
        elif key in ("p", "r") and self._items:
            job = self._items[self._selected][0]
            self._control("retry" if key == "r" else "resume" if job.state == "paused" else "pause", job.name)

    def frame(self, width: int, height: int) -> list[Text]:
        daemon = daemon_state(self._state)
        try:
            with open_database(self._state) as db:
                jobs = read_jobs(db, is_alive=daemon.running)
                lines = _header(daemon, jobs, width)
                lines += [fit(age, width, "yellow")] if (age := note_on_age(self._state)) else []
                for job in jobs:
                    job.runs = self._shown_runs(db, job)
                self._follow_selection([(job, run) for job in jobs for run in [*job.runs] or (None,)])
                lines += self._body(db, width, height - len(lines) - 1) if self._items else []
        except OrchestratorError as error:
            lines = [
                *_header(daemon, [], width),
                *(fit(part, width, "dim") for part in textwrap.wrap(str(error), max(width, 20))),
            ]
        return [*lines[: height - 1], *[fit("", width)] * (height - 1 - len(lines)), self._footer(width)]

    def _shown_runs(self, db: Reader, job: JobStatus) -> list[RunStatus]:
        runs = [run for run in job.runs if not run.is_unwatched or run.counts["queued"] or run.counts["running"]]
        ranking = leaderboard.ranking_of(db, job.name) if self._is_sorted else None
        places = (
            {each.run: place for place, each in enumerate(leaderboard.leaders(db, job.name, ranking))}
            if ranking
            else {}
        )
        return sorted(runs, key=lambda run: places.get(run.name, len(places)))

    def _follow_selection(self, items: list[Item]) -> None:
        """New runs may sort above the selected one. A new order starts at the job's first run."""
        names = [(job.name, run and run.name) for job, run in items]
        job, run = self._items[self._selected] if self._items else (None, None)
        chosen = (job and job.name, run and run.name)
        if self._is_reordered:
            chosen, self._is_reordered = next((name for name in names if name[0] == chosen[0]), chosen), False
        self._selected = names.index(chosen) if chosen in names else max(0, min(self._selected, len(items) - 1))
        self._items = items

    def _body(self, db: Reader, width: int, height: int) -> list[Text]:
        glances: dict[int, Glance] = {}

        def glance(item: Item) -> Glance:
            job, run = item
            if run and run.track_id not in glances:
                glances[run.track_id] = glance_at(db, job, run)
            return glances[run.track_id] if run else Glance()

        columns, item = Columns.for_width(width, self._items), self._items[self._selected]
        render = partial(item_lines, glance_at=glance, columns=columns, width=width)
        if (run := item[1]) and self._view == "overlay":
            return pages.overlay(
                db, item[0], run, self._first_panel, (width, height), colour=not os.environ.get("NO_COLOR")
            )
        if run and self._view == "classes":
            lines = [columns.heading(), render(item, selected=True, with_job=False)[0]]
            return lines + pages.classes_and_slices(db, item[0], run, (width, height - len(lines)))
        if self._view == "run":
            lines = [
                columns.heading(),
                *(line for line in render(item, selected=True, with_job=True) if "└" not in line.plain[:3]),
            ]
            for text, style in (
                *remarks(item[0], None, glance(item)),
                *(remarks(*item, glance(item)) if item[1] else ()),
            ):
                lines += [fit(part, width, style) for part in textwrap.wrap(text, max(width, 20), max_lines=3)]
        else:
            # On a large terminal a long list still leaves room for the selected run's curves.
            lines = [columns.heading(), *self._list(render, height - 1 if height < 36 else height * 2 // 3)]
        room = height - len(lines)
        if item[1] and (self._view == "run" or room >= _LEAST_PREVIEW_HEIGHT):
            lines += detail_lines(detail_of(db, item[1]), glance(item).metric, width, room, self._first_panel)
        return lines

    def _list(self, render: Callable[..., list[Text]], height: int) -> list[Text]:
        """Only the runs in view are read."""
        items = self._items
        self._top = max(0, min(self._top, self._selected), self._selected - height + 1)
        while True:
            lines: list[Text] = []
            last = self._top - 1
            for index in range(self._top, len(items)):
                with_job = index == self._top or items[index][0] is not items[index - 1][0]
                block = render(items[index], selected=index == self._selected, with_job=with_job)
                if lines and len(lines) + len(block) > height:
                    break
                lines, last = lines + block, index
            if last >= self._selected:
                self._page = max(1, last - self._top)
                return lines
            self._top += 1

    def _footer(self, width: int) -> Text:
        is_paused = bool(self._items) and self._items[self._selected][0].state == "paused"
        keys = {"↑↓": "move", "←→": "metric", "esc": "back"}
        if self._view == "list":
            keys = {
                "↑↓": "move",
                "enter": "open",
                "s": "unsort" if self._is_sorted else "sort",
                "o": "overlay",
                "c": "classes",
            }
        elif self._view == "classes":
            del keys["←→"]
        keys |= {"p": "resume" if is_paused else "pause", "r": "retry", "q": self._quit_label}
        has_message = time.monotonic() - self._message_at < _MESSAGE_SECONDS
        # On a narrow terminal, the keys that anyone would try give way first.
        for key in ("↑↓", *("soc" if has_message else ""), "r", "c", "o", "s"):
            if sum(len(key) + len(action) + 3 for key, action in keys.items()) + 30 * has_message > width + 2:
                keys.pop(key, None)
        line = Text("  ").join(Text.assemble((key, "bold cyan"), " ", action) for key, action in keys.items())
        if has_message:
            note = plain(f"  {self._message}", "yellow")
        else:
            place = f"  {self._selected + 1} of {len(self._items)}" if self._items else ""
            note = Text(place if line.cell_len + len(place) <= width else "", "dim")
        return fit(Text.assemble(line, fit(note, width - line.cell_len, right=True)), width)
