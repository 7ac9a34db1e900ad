"""Sets a project up: `init`, `check` and `schema`."""

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import CONFIG, ConfigFile, JobName, StateOverride
from orchestrator.cli.output import print_json, say
from orchestrator.core.errors import OrchestratorError, UsageError, short_list
from orchestrator.core.formatting import counted, metric_label, number, printable
from orchestrator.core.paths import absolute, run_name

if TYPE_CHECKING:
    from orchestrator.analysis.health.witness import Testimony
    from orchestrator.config.schema import Config
    from orchestrator.execution.pool import WorkerPool
    from orchestrator.protocol.messages import Result

_RUNS_TO_EXPLAIN = 3


def init(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="A run, or a folder of runs.")] = Path(),
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Write a config from what is in a directory."""
    from orchestrator.tools.scaffold import draft_config

    if config.exists():
        raise OrchestratorError(f"{config} exists already; edit it, or name another file with --config")
    if directory.is_file():
        raise UsageError(f"{directory} is a file; name the directory that holds it")
    draft = draft_config(absolute(directory), absolute(config).parent)
    if state_dir:
        draft.lines += ["", "[orchestrator]"]
        draft.set("state_dir", run_name(absolute(state_dir), absolute(config).parent))
    text = "\n".join(draft.lines) + "\n"
    with config.open("x", encoding="utf-8") as file:
        file.write(text)
    print(text, end="")
    next_step = "left to fill in:" if draft.left_to_do else "next, run `orchestrator check` or `orchestrator start`"
    say(f"wrote {config}; {next_step}")
    for item in draft.left_to_do:
        say(f"  {item}")


def _print_task_and_opinions(result: "Result") -> None:
    """Prints the task that a trial settled on, and how its scores compare with the framework's own."""
    if result.settled:
        for line in result.settled.lines():
            print(printable(f"    task: {line}"))
    for opinion in result.second_opinions:
        name = metric_label(opinion.dataset, opinion.metric)
        figures = f"{name} is {number(opinion.ours)} here and {number(opinion.value)} in {opinion.judge}"
        print(printable(f"    {figures}: {opinion.explanation or 'they agree'}"))


def _print_testimonies(verdicts: list[tuple["Testimony", bool]]) -> None:
    """Prints how the scores compare with those that the trainer logged of the same checkpoint."""
    from orchestrator.analysis.health.witness import LIKELY_CAUSES

    for testimony, is_too_far in verdicts:
        verdict = f"it disagrees: {LIKELY_CAUSES}" if is_too_far else "sampling explains any gap"
        print(printable(f"    on the whole set, {testimony}: {verdict}"))


def _warn_of_one_model(job: str, builder: str, names: list[str]) -> None:
    """Warns if a job's runs differ in the hyperparameters `names`, which its builder does not take."""
    if names:
        say(
            f"warning: {job}: its runs differ in {short_list(names)}, but {builder} builds one model for them all; "
            "if that changes the model, give the function a parameter `hyperparameters`, or `hp` for KerasTuner"
        )


def _check_job(pool: "WorkerPool", config: "Config", name: str) -> bool:
    """Tries one job on its newest checkpoint, prints the outcome, and returns whether it passed."""
    from orchestrator.checkpoints.formats.base import Incomplete, NotACheckpoint
    from orchestrator.checkpoints.runs import watched_directories
    from orchestrator.protocol.messages import Result
    from orchestrator.tools.oneoff import require_scores, run_once
    from orchestrator.tools.survey import newest_checkpoint, overlooked_in, settings_that_differ
    from orchestrator.tools.witnessing import Witness

    job = config.jobs[name]
    newest = []
    try:
        directories = watched_directories(config, name)
        for directory in directories:
            if candidate := newest_checkpoint(directory, job):
                newest.append((directory, candidate))
    except OrchestratorError as error:
        say(f"error: {name}: {error}")
        return False

    path = None
    if newest:
        directory, candidate = max(newest, key=lambda pair: pair[1].modified)
        path = directory / candidate.name
    else:
        for directory in directories[:_RUNS_TO_EXPLAIN]:
            for note in overlooked_in(directory, run_name(directory, config.base)):
                say(f"warning: {name}: {note}")

    try:
        report = run_once(pool, config, name, path, trial=True)
        if job.builder and report.takes_hyperparameters is False:
            runs = [directory for directory, _ in newest]
            _warn_of_one_model(name, job.builder, settings_that_differ(runs, job))
        for line in report.logs:
            if line.level == "warning":
                say(f"warning: {name}: {line.message}")
        scores = " ".join(f"{metric}={number(value)}" for metric, value in require_scores(report).items())
    except OrchestratorError as error:
        place = f"{run_name(path, config.base)}: " if path else ""
        say(f"error: {name}: {place}{error}")
        return False

    if path:
        outcome = f"a trial of {run_name(path, config.base)} gave {scores}"
    else:
        outcome = f"it sets up, but {short_list(job.watch)} has no checkpoint to try yet"
    print(printable(f"ok  {name}  {outcome}"))
    assert isinstance(report.outcome, Result)
    if not all(map(math.isfinite, report.outcome.scores.values())):
        say(f"warning: {name}: a score is NaN or infinite; the checkpoint has diverged, or one batch is too little")
    _print_task_and_opinions(report.outcome)
    if newest:
        directory, candidate = max(newest, key=lambda pair: pair[1].modified)
        # A live trainer may have deleted the checkpoint by now.
        with suppress(OSError, OrchestratorError, Incomplete, NotACheckpoint):
            witness = Witness(config, job, directories, directory, candidate)
            # One batch is too small a sample to tell much, and may be unlike the rest.
            if witness.compare(report.outcome) and isinstance(
                whole := run_once(pool, config, name, path).outcome, Result
            ):
                _print_testimonies(witness.compare(whole))
    return True


def check(job: JobName = None, config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """Try each job on one batch of its newest checkpoint."""
    from orchestrator.config.loading import choose_job, load_config
    from orchestrator.tools.oneoff import worker_pool

    loaded = load_config(config, state_dir)
    failures = 0
    with worker_pool(loaded.settings) as pool:
        names = [choose_job(loaded, job)] if job else list(loaded.jobs)
        for name in names:
            if not _check_job(pool, loaded, name):
                failures += 1
    if failures:
        raise OrchestratorError(f"{counted(failures, 'job')} failed the check")


def schema() -> None:
    """Print the config's JSON Schema, by which an editor can check it."""
    from orchestrator.config.json_schema import config_schema

    print_json(config_schema())
