"""`init` and `check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import CONFIG, ConfigFile, JobName, StateOverride
from orchestrator.cli.output import say
from orchestrator.core.errors import OrchestratorError, UsageError, short_list
from orchestrator.core.formatting import counted, metric_label, number, printable
from orchestrator.core.paths import absolute, run_name

if TYPE_CHECKING:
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
    say(
        f"wrote {config}; "
        + ("left to fill in:" if draft.left_to_do else "next, run `orchestrator check` or `orchestrator start`")
    )
    for item in draft.left_to_do:
        say(f"  {item}")


def _print_findings(result: "Result") -> None:
    for line in result.settled.lines() if result.settled else ():
        print(printable(f"    task: {line}"))
    for opinion in result.second_opinions:
        name = metric_label(opinion.dataset, opinion.metric)
        figures = f"{name} is {number(opinion.ours)} here and {number(opinion.value)} in {opinion.judge}"
        print(printable(f"    {figures}: {opinion.explanation or 'they agree'}"))


def _warn_of_one_model(job: str, builder: str, names: list[str]) -> None:
    if names:
        say(
            f"warning: {job}: its runs differ in {short_list(names)}, but {builder} builds one model for them all; "
            "if that changes the model, give the function a parameter `hyperparameters`, or `hp` for KerasTuner"
        )


def check(job: JobName = None, config: ConfigFile = CONFIG, state_dir: StateOverride = None) -> None:
    """Try each job on one batch of its newest checkpoint."""
    from orchestrator.checkpoints.runs import watched_directories
    from orchestrator.config.loading import choose_job, load_config
    from orchestrator.protocol.messages import Result
    from orchestrator.tools.oneoff import run_once, scores_of, worker_pool
    from orchestrator.tools.survey import newest_checkpoint, overlooked_in, settings_that_differ

    loaded, failures = load_config(config, state_dir), 0
    with worker_pool(loaded.settings) as pool:
        for name in [choose_job(loaded, job)] if job else loaded.jobs:
            try:
                directories = watched_directories(loaded, name)
                found = [(d, c) for d in directories if (c := newest_checkpoint(d, loaded.jobs[name]))]
            except OrchestratorError as error:
                failures += 1
                say(f"error: {name}: {error}")
                continue
            directory, candidate = max(found, key=lambda pair: pair[1].modified, default=(None, None))
            path = directory / candidate.name if directory and candidate else None
            for empty in () if found else directories[:_RUNS_TO_EXPLAIN]:
                for note in overlooked_in(empty, run_name(empty, loaded.base)):
                    say(f"warning: {name}: {note}")
            try:
                report = run_once(pool, loaded, name, path, trial=True)
                if (builder := loaded.jobs[name].builder) and report.takes_hyperparameters is False:
                    _warn_of_one_model(name, builder, settings_that_differ([d for d, _ in found], loaded.jobs[name]))
                for line in (line for line in report.logs if line.level == "warning"):
                    say(f"warning: {name}: {line.message}")
                scores = " ".join(f"{metric}={number(value)}" for metric, value in scores_of(report).items())
            except OrchestratorError as error:
                failures += 1
                say(f"error: {name}: {f'{run_name(path, loaded.base)}: ' if path else ''}{error}")
                continue
            tried = (
                f"a trial of {run_name(path, loaded.base)} gave {scores}"
                if path
                else f"it sets up, but {short_list(loaded.jobs[name].watch)} has no checkpoint to try yet"
            )
            print(printable(f"ok  {name}  {tried}"))
            assert isinstance(report.outcome, Result)
            _print_findings(report.outcome)
    if failures:
        raise OrchestratorError(f"{counted(failures, 'job')} failed the check")
