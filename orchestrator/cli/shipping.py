"""Makes files from scored checkpoints: `export`, `average` and `replay`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli.completion import complete_run
from orchestrator.cli.options import CONFIG, ConfigFile, EvaluationName, JobName, StateOverride
from orchestrator.cli.output import print_table, say
from orchestrator.cli.results import notes_on_ranking
from orchestrator.core.errors import UsageError, short_list
from orchestrator.core.formatting import counted, interval, number, printable
from orchestrator.core.paths import StateDir

_Folder = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to put the files and card.json.")]
_TestData = Annotated[str | None, typer.Option(metavar="DATA", help="Score it once on this, apart from the ranking.")]
_AGAINST_BEST = {
    "better": "The average really beats",
    "worse": "The average is worse than",
    "tied": "The data cannot tell the average from",
    "no test": "There is no test of the average against",
}


def _exit_on_sigterm() -> None:
    """Has SIGTERM raise SystemExit, so that half-made copies are deleted on the way out."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _print_scores(card: dict[str, Any]) -> None:
    test_scores = card["test"]["scores"] if card["test"] else {}
    rows = []
    for split, scores in (("validation", card["scores"]), ("test", test_scores)):
        for metric, score in scores.items():
            rows.append([split, metric, score["value"], interval(score["low"], score["high"])])
    print_table(["on", "metric", "value", "95% interval"], rows)


def _say_written(state: StateDir, card: dict[str, Any], output: Path) -> None:
    from orchestrator.tools.export_folder import CARD

    for note in notes_on_ranking(state, card["job"], card["run"]):
        say(note)
    path = output / card["checkpoint"]
    # `from_pretrained` takes the folder that holds the weights.
    if card["format"] == "transformers" and not path.is_dir():
        path = output
    say(f"wrote {path} and {output / CARD}, from {card['run']}")


def export(
    evaluation: EvaluationName,
    output: _Folder,
    test: _TestData = None,
    job: JobName = None,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Copy a checkpoint out, with a card of its scores, settings and checksums."""
    from orchestrator.config.loading import load_config
    from orchestrator.tools import exporting

    _exit_on_sigterm()
    loaded = load_config(config, state_dir)
    card = exporting.export(loaded, evaluation, job, output, test, say)
    _print_scores(card)
    _say_written(loaded.state, card, output)


def _against_best(best: dict[str, Any]) -> str:
    """Returns sentences that say whether an average beats its run's best checkpoint."""
    text = f"{_AGAINST_BEST[best['verdict']]} the run's best, {best['checkpoint']}, "
    text += f"whose {best['metric']} is {number(best['value'])}."
    if best["difference"] is not None:
        bounds = "" if best["low"] is None else f" (95% interval {interval(best['low'], best['high'])})"
        text += f" The difference is {best['difference']:+.4g}{bounds}."
    return text + " The best was picked on these very examples, which flatters it."


def average(
    run: Annotated[str, typer.Argument(autocompletion=complete_run)],
    output: _Folder,
    top: Annotated[int | None, typer.Option(metavar="N", min=2, help="The best N that survive; by default 3.")] = None,
    last: Annotated[int | None, typer.Option(metavar="N", min=2, help="The last N that survive.")] = None,
    test: _TestData = None,
    job: JobName = None,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Average some of a run's checkpoints, and tell whether that beats its best."""
    from orchestrator.config.loading import load_config
    from orchestrator.tools import averaging

    if top and last:
        raise UsageError("give either --top or --last")
    _exit_on_sigterm()
    loaded = load_config(config, state_dir)
    card = averaging.average(loaded, run, job, output, top=top, last=last, test=test, say=say)
    names = [member["checkpoint"] for member in card["average"]["of"]]
    print(printable(f"The mean of {counted(len(names), 'checkpoint')}: {short_list(names, 10)}"), end="\n\n")
    _print_scores(card)
    print(f"\n{printable(_against_best(card['average']['best']))}")
    _say_written(loaded.state, card, output)


def replay(
    evaluation: EvaluationName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .gif file.")],
    seed: Annotated[int | None, typer.Option(metavar="N", help="The episode's seed; by default the worst's.")] = None,
    job: JobName = None,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Play an evaluation's worst episode again, and save it as a GIF."""
    from orchestrator.config.loading import load_config
    from orchestrator.tools import replaying

    if output.suffix.lower() not in (".gif", ""):
        raise UsageError(f"a replay is a GIF; end the name {output} in .gif")
    _exit_on_sigterm()
    found, episode = replaying.replay(load_config(config, state_dir), evaluation, job, seed, output)
    print(printable(f"{found.title}: seed {episode.seed}, reward {episode.reward:.7g} in {episode.length} steps"))
    say(f"wrote {output}")
