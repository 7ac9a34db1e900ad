"""Puts a whole frame of the board together, and handles its keys. It needs no terminal."""

import os
import time
from collections.abc import Callable
from functools import partial

from rich.text import Text

from orchestrator.board import pages, text_pages
from orchestrator.board.detail import detail_lines
from orchestrator.board.frame import alert_lines, footer, header, wrapped
from orchestrator.board.overview import Columns, Item, item_lines, job_remarks, run_remarks, run_state
from orchestrator.board.text_pages import Paragraph
from orchestrator.board.widgets import fit
from orchestrator.config.alert_kinds import ALERT_KINDS
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.paths import StateDir
from orchestrator.store.connection.lock import daemon_state
from orchestrator.store.connection.reader import Reader, note_on_age, open_database
from orchestrator.store.read import leaderboard
from orchestrator.store.read.board import Glance, detail_of, read_glance
from orchestrator.store.read.status import JobStatus, RunStatus, read_jobs

_MESSAGE_SECONDS = 5.0
_LEAST_PREVIEW_HEIGHT = 6
_LEAST_LIST_HEIGHT = 8
# One line in this many may go to an alert.
_LINES_PER_ALERT = 10
_TEXT_VIEWS = {"?": "help", "a": "alerts", "L": "log", "f": "failures"}
_VIEWS = {"enter": "run", "o": "overlay", "c": "classes", **_TEXT_VIEWS}
_FAR = 10**9
_MOVES = {"up": -1, "k": -1, "down": 1, "j": 1, "home": -_FAR, "g": -_FAR, "end": _FAR, "G": _FAR}


def _items_of(jobs: list[JobStatus]) -> list[Item]:
    """Returns an item for each run, and one for each job that shows no run."""
    items: list[Item] = []
    for job in jobs:
        if job.runs:
            items += [(job, run) for run in job.runs]
        else:
            items.append((job, None))
    return items


def _trouble_of(job: JobStatus, run: RunStatus) -> int:
    """Returns a key that sorts runs with an alert first, by its gravity, and then those with a failure."""
    if alert := job.gravest_alerts.get(run.name):
        return ALERT_KINDS.index(alert.kind) - len(ALERT_KINDS)
    return 0 if run.counts["failed"] else 1


def _names_of(item: Item) -> tuple[str, str | None]:
    """Returns the names of an item's job and run, by which it is known from one frame to the next."""
    job, run = item
    return job.name, run.name if run else None


class Screen:
    """The board's view, selection and scrolling. Each frame is read afresh from the database.

    `control` is called with an action and a job's name when a key asks to pause, resume or retry. With
    `may_leave_daemon`, quitting asks whether the daemon is to run on.
    """

    def __init__(
        self,
        state: StateDir,
        control: Callable[[str, str], None],
        quit_label: str = "quit",
        *,
        may_leave_daemon: bool = False,
    ) -> None:
        self._state = state
        self._control = control
        self._quit_label = quit_label
        self._may_leave_daemon = may_leave_daemon
        self.is_closed = False
        self.leaves_daemon_running = False
        self._items: list[Item] = []
        # These are the indices of the selected item and of the first item in view.
        self._selected = 0
        self._top = 0
        self._first_panel = 0
        self._items_per_page = 1
        self._view = "list"
        # What the footer is asking for: "filter", "quit", or nothing.
        self._question = ""
        self._filter = ""
        # The first paragraph in view on a page of text.
        self._text_top = 0
        self._log_scale = False
        self._with_bands = True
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
        page = self._items_per_page
        moves = _MOVES | {"pageup": -page, "pagedown": page, " ": page}
        if self._question == "quit":
            self._answer_quit(key)
        elif self._question == "filter":
            self._edit_filter(key)
        elif key in moves and self._view in _TEXT_VIEWS.values():
            self._text_top += moves[key]
        elif key in moves:
            self._selected = max(0, min(self._selected + moves[key], len(self._items) - 1))
        else:
            self._obey(key)

    def _answer_quit(self, key: str) -> None:
        self._question = ""
        self.is_closed = key in ("s", "l")
        self.leaves_daemon_running = key == "l"

    def _edit_filter(self, key: str) -> None:
        if len(key) == 1:
            self._filter += key
        elif key == "backspace":
            self._filter = self._filter[:-1]
        elif key == "escape":
            self._filter = self._question = ""
        elif key in ("enter", "up", "down"):
            self._question = ""

    def _obey(self, key: str) -> None:
        if view := _VIEWS.get(key):
            self._view = "list" if view == self._view else view
            self._first_panel = 0
            self._text_top = _FAR if view == "log" else 0
        elif key in ("escape", "backspace"):
            if self._view == "list":
                self._filter = ""
            self._view = "list"
        elif key == "q" and self._may_leave_daemon:
            self._question = "quit"
        elif key == "q":
            self.is_closed = True
        elif key == "/":
            self._question = "filter"
            self._view = "list"
        elif key == "y":
            self._log_scale = not self._log_scale
        elif key == "b":
            self._with_bands = not self._with_bands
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
                lines = header(daemon, jobs, width)
                if age := note_on_age(self._state):
                    lines.append(fit(age, width, "yellow"))
                if self._view == "list":
                    lines += alert_lines(jobs, width, height // _LINES_PER_ALERT)
                self._replace_items(self._shown_items(db, jobs))
                room = height - len(lines) - 1
                if self._view in _TEXT_VIEWS.values():
                    lines += self._text_page(db, jobs, width, room)
                elif self._items:
                    lines += self._body(db, width, room)
                elif self._filter:
                    lines.append(fit(f" nothing matches {self._filter}", width, "dim"))
        except OrchestratorError as error:
            lines = header(daemon, [], width) + wrapped(str(error), width, "dim")
        padding = [fit("", width)] * (height - 1 - len(lines))
        return [*lines[: height - 1], *padding, self._footer(width)]

    def _shown_items(self, db: Reader, jobs: list[JobStatus]) -> list[Item]:
        """Returns the items that pass the filter, with the jobs that are in trouble first."""
        for job in jobs:
            job.runs = self._shown_runs(db, job)
        items = _items_of(sorted(jobs, key=lambda job: not job.alerts and job.state != "held"))
        words = self._filter.casefold().split()

        def passes(item: Item) -> bool:
            job, run = item
            text = f"{job.name} {run.name} {run_state(job, run)}" if run else f"{job.name} {job.state}"
            return all(word in text.casefold() for word in words)

        return list(filter(passes, items)) if words else items

    def _shown_runs(self, db: Reader, job: JobStatus) -> list[RunStatus]:
        """Returns the runs that are watched or have open evaluations: by rank if sorted, or else trouble first."""
        runs = [run for run in job.runs if not run.is_unwatched or run.counts["queued"] or run.counts["running"]]
        if self._is_sorted:
            return sorted(runs, key=pages.leaderboard_order(db, job.name, leaderboard.ranking_of(db, job.name)))
        return sorted(runs, key=partial(_trouble_of, job))

    def _text_page(self, db: Reader, jobs: list[JobStatus], width: int, height: int) -> list[Text]:
        """Draws the current page of text under its title."""
        _, run = self._items[self._selected] if self._items else (None, None)
        title = self._view
        if self._view == "help":
            paragraphs = text_pages.help_page()
        elif self._view == "alerts":
            paragraphs = text_pages.alerts_page(jobs)
        elif run is None:
            paragraphs = [Paragraph(" ", "no run is selected", "dim")]
        else:
            title += f" of {run.name}"
            paragraphs = text_pages.log_page(db, run) if self._view == "log" else text_pages.failures_page(db, run)
        lines, self._text_top = text_pages.scrolled(paragraphs, self._text_top, width, max(height - 1, 1))
        self._items_per_page = max(1, height // 2)
        return [fit(f" {title}", width, "reverse"), *lines]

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
            return pages.overlay(
                db,
                job,
                run,
                self._first_panel,
                (width, height),
                colour=colour,
                log_scale=self._log_scale,
                with_bands=self._with_bands,
            )
        lines = [columns.heading()]
        if run and self._view == "classes":
            lines.append(render(item, selected=True, with_job=False)[0])
            return lines + pages.classes_and_slices(db, job, run, (width, height - len(lines)))
        if self._view == "run":
            # The list's remarks are cut to one line, so they are dropped here and wrapped instead.
            lines += [line for line in render(item, selected=True, with_job=True) if "└" not in line.plain[:3]]
            remarks = job_remarks(job)
            if run:
                remarks += [(alert.message, "red") for alert in job.alerts if alert.run == run.name]
                remarks += run_remarks(job, run, glance(item))
            for text, style in remarks:
                lines += wrapped(text, width, style, max_lines=3)
        else:
            # A long list scrolls, and so leaves room for the selected run's curves.
            list_height = max(height - 1 - max(_LEAST_PREVIEW_HEIGHT, height // 3), min(height - 1, _LEAST_LIST_HEIGHT))
            top_before = self._top
            may_fit = len(self._items) < list_height
            listed = self._list_lines(render, list_height) if may_fit else []
            if not may_fit or self._items_per_page + 1 < len(self._items):
                # Runs matter more than the remarks under them.
                self._top = top_before
                listed = self._list_lines(partial(render, with_remarks=False), list_height)
            lines += listed
        room = height - len(lines)
        if run and (self._view == "run" or room >= _LEAST_PREVIEW_HEIGHT):
            lines += detail_lines(
                detail_of(db, run), glance(item).metric, width, room, self._first_panel, log_scale=self._log_scale
            )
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
        if self._view in _TEXT_VIEWS.values():
            return {"↑↓": "scroll", "esc": "back", "q": self._quit_label}
        scale = "linear" if self._log_scale else "log scale"
        if self._view == "list":
            hints = {"↑↓": "move", "enter": "open", "/": self._filter or "filter"}
            hints |= {"s": "unsort" if self._is_sorted else "sort", "o": "overlay", "c": "classes", "y": scale}
            if self._filter:
                hints["esc"] = "all runs"
        elif self._view == "classes":
            hints = {"↑↓": "move", "esc": "back"}
        else:
            hints = {"↑↓": "move", "←→": "metric", "y": scale, "esc": "back"}
            if self._view == "overlay":
                hints["b"] = "runs" if self._with_bands else "settings"
        is_paused = bool(self._items) and self._items[self._selected][0].state == "paused"
        hints |= {"L": "log", "f": "failures", "p": "resume" if is_paused else "pause", "r": "retry"}
        return hints | {"?": "help", "q": self._quit_label}

    def _footer(self, width: int) -> Text:
        """Returns the last line, which has the hints or else asks a question."""
        if self._question == "quit":
            return footer({"s": "stop the daemon", "l": "leave it running", "esc": "back"}, width)
        if self._question == "filter":
            return fit(f"/{self._filter}▏", width, "bold")
        has_message = time.monotonic() - self._message_at < _MESSAGE_SECONDS
        place = f"{self._selected + 1} of {len(self._items)}" if self._items else ""
        return footer(self._key_hints(), width, message=self._message if has_message else "", place=place)
