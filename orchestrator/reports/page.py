"""Writes the report: one HTML file that needs no other. It opens with the alerts and the leaderboards."""

import math
import os
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from orchestrator.analysis.bands import band_of
from orchestrator.analysis.settings import telling_names
from orchestrator.core import formatting, limits
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files.outputs import write_output
from orchestrator.core.paths import StateDir
from orchestrator.protocol.animations import small_gif
from orchestrator.protocol.pictures import small_png
from orchestrator.reports import figures
from orchestrator.reports.errors import answers_over_time, choose_dataset, errors_of
from orchestrator.reports.leaderboard import Standing, describe_winner, rank_runs
from orchestrator.reports.names import short_names
from orchestrator.reports.series import ABOUT_BANDS, mean_line, read_curves
from orchestrator.reports.study import Study, describe_study, notes_on_members, runs_cell, study_of
from orchestrator.store.connection.lock import daemon_state
from orchestrator.store.connection.reader import Reader, open_database
from orchestrator.store.read import evaluations, example_records, report, trainer_logs
from orchestrator.store.read.leaderboard import ranking_of
from orchestrator.store.read.status import JobStatus, read_jobs
from orchestrator.store.write import identity

_FIGURE_INCHES = (5.0, 3.1)
_SMALL_FIGURE_INCHES = (3.4, 2.5)
_MOST_METRICS = 24
_MOST_LOGGED = 9
_LOGGED_POINTS = 300
_MOST_HYPERPARAMETERS = 12
_MOST_CLASSES = 24
_MOST_RUNS_IN_DEPTH = 6
_MOST_ANSWERS = 6
_MOST_BOXES = 16
_MOST_IMAGES_OF_A_RUN = 12
_IMAGE_SIDE = 384
_MOST_ROWS = 500
_NAME_CHARACTERS = 48


def _inline(svg: bytes) -> Markup:
    """Returns an SVG file as markup for the page. That is safe, since matplotlib has escaped the text inside."""
    text = svg.decode()
    return Markup(text[text.index("<svg") :])


def _thin_out(items: list[Any], most: int) -> list[Any]:
    """Returns up to `most` evenly spaced items, which include the last."""
    stride = math.ceil(len(items) / most) or 1
    from_the_end = items[::-stride]
    return from_the_end[::-1]


def _picture_url(content: bytes) -> str:
    kind = "gif" if content.startswith(b"GIF") else "png"
    return f"data:image/{kind};base64,{b64encode(content).decode()}"


def _small_picture(path: Path) -> bytes | None:
    """Returns an image file at a size that suits the page: a GIF if it moves, and otherwise a PNG."""
    if animation := small_gif(path):
        return animation
    still = small_png(path, _IMAGE_SIDE)
    return still[0] if still else None


class _Section:
    """What the page shows of one job. `page.html` reads the public attributes and methods by name."""

    def __init__(self, db: Reader, state: StateDir, job: JobStatus) -> None:
        self._db = db
        self._state = state
        self.job = job
        self._base = Path(identity.read(db).base or state.root.parent)
        ranking = ranking_of(db, job.name)
        self.board: list[Standing] = rank_runs(db, job.name, ranking) if ranking else []
        # The ranked runs come first, in the leaderboard's order.
        tracks = {run.name: run.track_id for run in job.runs}
        ranked_runs = [row.run for row in self.board]
        self._tracks = {name: tracks[name] for name in (*ranked_runs, *tracks)}
        shown = {name: self.relative(name) if os.path.isabs(name) else name for name in self._tracks}
        short = short_names(shown.values(), _NAME_CHARACTERS)
        self.names = {name: short[shown[name]] for name in shown}
        self.colours = dict(zip(self._tracks, figures.COLOURS, strict=False))
        differing = telling_names({row.run: row.hyperparameters for row in self.board})
        self.hyperparameters = differing[:_MOST_HYPERPARAMETERS]
        self.answer = describe_winner(self.board, self.names) if self.board else None
        self.study = study_of(db, job.name, ranking) if ranking else Study()
        self.study_answer = describe_study(self.study)
        self._settings = self.study.settings
        self.setting_colours = dict(zip((setting.name for setting in self._settings), figures.COLOURS, strict=False))
        if self.study.has_seeds:
            # A run has the colour of its setting.
            self.colours = {
                run: self.setting_colours[setting.name]
                for setting in self._settings[: len(self.setting_colours)]
                for run in setting.runs
            }
        self.best = report.best(db, job.name)
        self.unscored = report.unscored(db, job.name, _MOST_ROWS)
        self.resources = report.run_costs(db, job.name)
        self.phases = report.mean_phase_seconds(db, job.name)
        self.subject = self._choose_subject()
        self.errors = None
        if self.subject:
            with suppress(OrchestratorError):
                dataset = choose_dataset(db, self.subject, None)
                self.errors = errors_of(db, self.subject, dataset, limits.PICTURES, with_pictures=True)

    def _choose_subject(self) -> evaluations.Evaluation | None:
        """Returns the evaluation whose errors are shown: the winner, or without a ranking the first run's latest."""
        if self.board:
            return evaluations.by_id(self._db, self.board[0].evaluation_id)
        for track_id in self._tracks.values():
            if done := evaluations.of_track(self._db, track_id, "done"):
                return done[-1]
        return None

    def relative(self, path: str) -> str:
        """Returns a path from the config's folder. One in a state directory elsewhere starts at that one's name."""
        root = self._state.root
        is_elsewhere = Path(path).is_relative_to(root) and not root.is_relative_to(self._base)
        return os.path.relpath(path, root.parent if is_elsewhere else self._base)

    def without_paths(self, text: str) -> str:
        """Removes the config's folder from the paths in a message."""
        return text.replace(f"{self._base}/", "")

    def _figure(self, title: str, series: figures.Series, unit: str = "step") -> Markup:
        """Draws the runs' curves, or a band for each setting if some have several runs."""
        if not self.study.has_seeds:
            return _inline(figures.sweep_figure(title, series, self.colours, _FIGURE_INCHES, unit))
        bands = {setting.name: band_of([series.get(run, []) for run in setting.runs]) for setting in self._settings}
        means = {name: mean_line(band) for name, band in bands.items() if band}
        return _inline(figures.sweep_figure(title, means, self.setting_colours, _FIGURE_INCHES, unit, bands))

    def curves(self) -> tuple[list[Markup], int]:
        """Returns a figure for each metric and set, and the number of metrics that were left out."""
        recorded = report.latest_metrics(self._db, self.job.name)
        metrics = [name for name in dict.fromkeys([*self.job.summary.metrics, *recorded]) if name in recorded]
        drawn = []
        for metric in metrics[:_MOST_METRICS]:
            curves = read_curves(self._db, metric, job=self.job.name)
            for dataset in dict.fromkeys(curve.dataset for curve in curves):
                series = {curve.run: curve.points for curve in curves if curve.dataset == dataset}
                title = formatting.metric_label(dataset, metric)
                drawn.append(self._figure(title, series))
        return drawn, max(0, len(metrics) - _MOST_METRICS)

    def trainer_curves(self) -> tuple[list[Markup], int]:
        """Returns a figure for each of the first names that the trainers logged, and the number that were left out."""
        logged = (curve.label for run in self._tracks for curve in trainer_logs.names_of(self._db, run))
        labels = list(dict.fromkeys(logged))
        charts: dict[tuple[str, str], figures.Series] = {}
        for run, track_id in self._tracks.items():
            for curve in trainer_logs.drawn_curves(self._db, run, track_id, labels[:_MOST_LOGGED], _LOGGED_POINTS):
                charts.setdefault((curve.label, curve.unit), {})[run] = curve.points
        drawn = [self._figure(label, series, unit) for (label, unit), series in list(charts.items())[:_MOST_METRICS]]
        return drawn, max(0, len(labels) - _MOST_LOGGED)

    def against_hyperparameters(self) -> list[Markup]:
        """Returns a figure of the runs' best scores against each hyperparameter that differs."""
        drawn = []
        for name in self.hyperparameters:
            rows = [row for row in self.board if name in row.hyperparameters]
            points = [
                (row.hyperparameters[name], row.value, row.low, row.high, self.colours.get(row.run)) for row in rows
            ]
            drawn.append(_inline(figures.hyperparameter_figure(name, rows[0].metric, points, _SMALL_FIGURE_INCHES)))
        return drawn

    def confusion(self) -> dict[str, Any] | None:
        """Returns the subject's confusion matrix, if it has one. Of many classes, the most confused are shown."""
        if not self.subject or not self.errors:
            return None
        pairs = example_records.confusion(self._db, self.subject.id, self.errors.dataset)
        if not pairs:
            return None
        classes = example_records.classes(self._db, self.subject.id, self.errors.dataset)
        totals = {each.name: each.examples for each in classes}
        most_confused_first = sorted(pairs, key=lambda pair: (pair.label == pair.predicted, -pair.examples))
        names = (name for pair in most_confused_first for name in (pair.label, pair.predicted))
        chosen = list(dict.fromkeys(names))[:_MOST_CLASSES]
        cells = {(pair.label, pair.predicted): pair.examples for pair in pairs}
        return {"classes": [name for name in totals if name in chosen], "totals": totals, "cells": cells}

    def answers(self) -> list[dict[str, Any]]:
        """Returns a few prompts with their answers as the subject's run went on, if its model writes any."""
        if not self.subject or not self.errors:
            return []
        done = evaluations.of_track(self._db, self._tracks[self.subject.run], "done")
        on_the_line = [each for each in done if not (each.is_abandoned or each.is_alias or each.repeat)]
        chosen = on_the_line[:1] + _thin_out(on_the_line[1:], _MOST_ANSWERS - 1)
        return answers_over_time(self._db, self.subject, self.errors.dataset, {each.id: each.step for each in chosen})

    def rewards(self) -> list[Markup]:
        """Returns a box plot of the rewards by step, for each of the first runs that has episodes."""
        drawn: list[Markup] = []
        for name, track_id in list(self._tracks.items())[:_MOST_RUNS_IN_DEPTH]:
            steps = report.steps_with_episodes(self._db, track_id)
            rewards = {}
            for evaluation_id, step in _thin_out(list(steps.items()), _MOST_BOXES):
                label = f"#{evaluation_id}" if step is None else str(step)
                rewards[label] = evaluations.finite_rewards(self._db, evaluation_id)
            if rewards:
                drawn.append(_inline(figures.rewards_figure(f"rewards in {self.names[name]}", rewards, _FIGURE_INCHES)))
        return drawn

    def images(self) -> dict[str, list[dict[str, Any]]]:
        """Returns, by run, some of the images that its evaluations saved, from the start of training to the end."""
        by_run: dict[str, list[dict[str, Any]]] = {}
        for name, track_id in self._tracks.items():
            if len(by_run) >= _MOST_RUNS_IN_DEPTH:
                break
            saved = report.steps_with_images(self._db, track_id)
            if not saved:
                continue
            _, last_images = saved[-1]
            per_step = min(_MOST_IMAGES_OF_A_RUN // 2, len(last_images))
            for step, images in _thin_out(saved, _MOST_IMAGES_OF_A_RUN // per_step):
                for title, path in images[:per_step]:
                    if picture := _small_picture(self._state.root / path):
                        by_run.setdefault(name, []).append({"step": step, "name": title, "picture": picture})
        return by_run


def write_report(state: StateDir, path: Path) -> None:
    """Renders `page.html` with a section for each job, and writes it to the path."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "number": formatting.number,
        "duration": formatting.duration,
        "size": formatting.size,
        "cell": figures.format_value,
        "picture": _picture_url,
        "shortened": formatting.shortened,
        "runs": runs_cell,
        "notes": notes_on_members,
    }
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    with open_database(state) as db:
        jobs = read_jobs(db, is_alive=daemon_state(state).running)
        page = template.render(
            sections=[_Section(db, state, job) for job in jobs],
            written=formatting.timestamp()[:16].replace("T", " "),
            most_rows=_MOST_ROWS,
            interval=formatting.interval,
            about_bands=ABOUT_BANDS,
            grey=figures.GREY,
        )
    write_output(path, page.encode(), "html", state)
