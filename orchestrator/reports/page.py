"""One HTML file that needs nothing else. It opens with the answer, and ends with the resources."""

import math
import os
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from orchestrator.core import formatting, limits
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files.outputs import write_output
from orchestrator.core.paths import StateDir
from orchestrator.protocol.hyperparameters import differing
from orchestrator.protocol.pictures import small_png
from orchestrator.reports import figures
from orchestrator.reports.errors import choose_dataset, errors_of
from orchestrator.reports.leaderboard import Standing, in_words, leaderboard
from orchestrator.reports.names import short_names
from orchestrator.reports.series import read_curves
from orchestrator.store.connection.lock import daemon_state
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import evaluations, example_records, report
from orchestrator.store.read import leaderboard as leaders
from orchestrator.store.read.status import JobStatus, read_jobs
from orchestrator.store.write import identity

_FIGURE_INCHES = (5.0, 3.1)
_SMALL_FIGURE_INCHES = (3.4, 2.5)
_MOST_METRICS = 24
_MOST_HYPERPARAMETERS = 12
_MOST_CLASSES = 24
_MOST_RUNS_IN_DEPTH = 6
_MOST_BOXES = 16
_MOST_IMAGES_OF_A_RUN = 12
_IMAGE_SIDE = 384
_MOST_ROWS = 500
_NAME_CHARACTERS = 48


def _inline(svg: bytes) -> Markup:
    """matplotlib has escaped the text inside."""
    text = svg.decode()
    return Markup(text[text.index("<svg") :])


def _evenly(items: list[Any], most: int) -> list[Any]:
    """With the last."""
    return items[::-1][:: math.ceil(len(items) / most) or 1][::-1]


class _Section:
    """What the page shows of one job."""

    def __init__(self, db: Reader, state: StateDir, job: JobStatus) -> None:
        self._db, self._state, self.job = db, state, job
        self._base = Path(identity.read(db).base or state.root.parent)
        ranking = leaders.ranking_of(db, job.name)
        self.board: list[Standing] = leaderboard(db, job.name, ranking) if ranking else []
        tracks = {run.name: run.track_id for run in job.runs}
        self._tracks = {name: tracks[name] for name in (*(row.run for row in self.board), *tracks)}
        shown = {name: self.relative(name) if os.path.isabs(name) else name for name in self._tracks}
        short = short_names(shown.values(), _NAME_CHARACTERS)
        self.names = {name: short[shown[name]] for name in shown}
        self.colours = dict(zip(self._tracks, figures.COLOURS, strict=False))
        self.hyperparameters = differing([row.hyperparameters for row in self.board])[:_MOST_HYPERPARAMETERS]
        self.answer = in_words(self.board, self.names) if self.board else None
        self.best, self.unscored = report.best(db, job.name), report.unscored(db, job.name, _MOST_ROWS)
        self.resources, self.phases = report.run_costs(db, job.name), report.mean_phase_seconds(db, job.name)
        self.subject, self.errors = self._subject(), None
        with suppress(OrchestratorError):
            if self.subject:
                self.errors = errors_of(
                    db, self.subject, choose_dataset(db, self.subject, None), limits.PICTURES, with_pictures=True
                )

    def _subject(self) -> evaluations.Evaluation | None:
        """The winner, or where nothing is ranked, the first run's latest."""
        if self.board:
            return evaluations.by_id(self._db, self.board[0].evaluation_id)
        done = (evaluations.of_track(self._db, track_id, "done") for track_id in self._tracks.values())
        return next((each[-1] for each in done if each), None)

    def relative(self, path: str) -> str:
        """From the config's folder. One in a state directory elsewhere starts at that directory's name."""
        root = self._state.root
        is_elsewhere = Path(path).is_relative_to(root) and not root.is_relative_to(self._base)
        return os.path.relpath(path, root.parent if is_elsewhere else self._base)

    def without_paths(self, text: str) -> str:
        return text.replace(f"{self._base}/", "")

    def curves(self) -> tuple[list[Markup], int]:
        """With the number of those that were left out."""
        recorded = report.latest_metrics(self._db, self.job.name)
        metrics = [name for name in dict.fromkeys([*self.job.summary.metrics, *recorded]) if name in recorded]
        found = []
        for metric in metrics[:_MOST_METRICS]:
            with suppress(OrchestratorError):
                curves = read_curves(self._db, metric, job=self.job.name)
                for dataset in dict.fromkeys(curve.dataset for curve in curves):
                    series = {curve.run: curve.points for curve in curves if curve.dataset == dataset}
                    title = formatting.metric_label(dataset, metric)
                    found.append(_inline(figures.sweep_figure(title, series, self.colours, _FIGURE_INCHES)))
        return found, max(0, len(metrics) - _MOST_METRICS)

    def against_hyperparameters(self) -> list[Markup]:
        found = []
        for name in self.hyperparameters:
            rows = [row for row in self.board if name in row.hyperparameters]
            points = [
                (row.hyperparameters[name], row.value, row.low, row.high, self.colours.get(row.run)) for row in rows
            ]
            found.append(_inline(figures.hyperparameter_figure(name, rows[0].metric, points, _SMALL_FIGURE_INCHES)))
        return found

    def confusion(self) -> dict[str, Any] | None:
        """With many classes, those that are confused most."""
        if not (
            self.subject
            and self.errors
            and (pairs := example_records.confusion(self._db, self.subject.id, self.errors.dataset))
        ):
            return None
        classes = {
            each.name: each.examples for each in example_records.classes(self._db, self.subject.id, self.errors.dataset)
        }
        mixed = sorted(pairs, key=lambda each: (each.label == each.predicted, -each.examples))
        chosen = list(dict.fromkeys(name for each in mixed for name in each[:2]))[:_MOST_CLASSES]
        cells = {each[:2]: each.examples for each in pairs}
        return {"classes": [name for name in classes if name in chosen], "totals": classes, "cells": cells}

    def rewards(self) -> list[Markup]:
        found: list[Markup] = []
        for name, track_id in list(self._tracks.items())[:_MOST_RUNS_IN_DEPTH]:
            steps = _evenly(list(report.steps_with_episodes(self._db, track_id).items()), _MOST_BOXES)
            rewards = {
                f"#{id_}" if step is None else str(step): evaluations.finite_rewards(self._db, id_)
                for id_, step in steps
            }
            if rewards:
                found.append(_inline(figures.rewards_figure(f"rewards in {self.names[name]}", rewards, _FIGURE_INCHES)))
        return found

    def images(self) -> dict[str, list[dict[str, Any]]]:
        """By run: what its evaluations saved, from the start of its training to the end."""
        found: dict[str, list[dict[str, Any]]] = {}
        for name, track_id in self._tracks.items():
            saved = report.steps_with_images(self._db, track_id) if len(found) < _MOST_RUNS_IN_DEPTH else []
            each = min(_MOST_IMAGES_OF_A_RUN // 2, len(saved[-1][1])) if saved else 1
            for step, images in _evenly(saved, _MOST_IMAGES_OF_A_RUN // each):
                for title, path in images[:each]:
                    if png := small_png(self._state.root / path, _IMAGE_SIDE):
                        found.setdefault(name, []).append({"step": step, "name": title, "png": png[0]})
        return found


def write_report(state: StateDir, path: Path) -> None:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": formatting.number, "duration": formatting.duration, "size": formatting.size}
    environment.filters |= {
        "cell": figures.label_of,
        "png": lambda png: f"data:image/png;base64,{b64encode(png).decode()}",
    }
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    with open_database(state) as db:
        page = template.render(
            sections=[_Section(db, state, job) for job in read_jobs(db, is_alive=daemon_state(state).running)],
            written=formatting.timestamp()[:16].replace("T", " "),
            most_rows=_MOST_ROWS,
            interval=formatting.interval,
            grey=figures.GREY,
        )
    write_output(path, page.encode(), "html", state)
