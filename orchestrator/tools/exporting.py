"""Copies a checkpoint out, with a card that says what it is and how good."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.config.jobs import DatasetJob
from orchestrator.config.schema import Config
from orchestrator.config.versions import Version
from orchestrator.core.files.outputs import require_outside_copies
from orchestrator.core.formatting import counted
from orchestrator.core.paths import absolute
from orchestrator.core.secrets import hide_in_text
from orchestrator.reports.score_statistics import ScoreStatistics
from orchestrator.statedir import controls
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read import evaluations, leaderboard
from orchestrator.tools import cards, export_folder
from orchestrator.tools.oneoff import require_result, with_data, worker_pool
from orchestrator.tools.scored_copies import ScoredCheckpoint


def _built_in_metrics(job: DatasetJob) -> set[str]:
    """Returns the names of the job's metrics, except those that a user's function or a tensor's mean provides."""
    return {name for name, measure in job.measures.items() if ":" not in measure[0] and measure[0] != "mean_tensor"}


def score_on_test_data(
    scored: ScoredCheckpoint, config: Config, path: Path, data: str, say: Callable[[str], None], average: str = ""
) -> dict[str, Any]:
    """Scores the checkpoint at the path on test data, stores the scores, and returns the card's `test` entry.

    It is a copy of `scored`, unless `average` names an average with that. If it was tested on the same data before,
    the stored scores are returned instead.
    """
    evaluation = scored.evaluation
    config = with_data(config, evaluation.job, data)
    job = config.jobs[evaluation.job]
    assert isinstance(job, DatasetJob)
    described = cards.describe_source(job.data["default"], config)
    # Test data is known by its content and by its function's name, and not by its file's name.
    function = data.rpartition(".py:")[2] if ".py:" in data else ""
    identity = json.dumps([described["sha256"] or described["versions"], function])
    with open_database(config.state) as db:
        earlier_tests = leaderboard.tests_of(db, evaluation.job, identity)
    if others := earlier_tests.keys() - {(evaluation.id, average)}:
        say(
            f"warning: {data} has scored {counted(len(others), 'other checkpoint')}; "
            "choosing among them by it would flatter the result"
        )
    scores = earlier_tests.get((evaluation.id, average))
    if scores and scores.keys() >= _built_in_metrics(job):
        say(f"it was scored on {data} before, so that result stands")
        return described | {"scores": scores}
    with worker_pool(config.settings) as pool:
        result = require_result(scored.run(pool, config, path, has_other_data=True, version=Version("", ())))
    with open_database(config.state) as db:
        statistics = ScoreStatistics(db, evaluation.job)
        scores = cards.describe_scores(statistics, statistics.add_unstored(result))
    stored = [evaluation.id, average, identity, hide_in_text(described["source"]), scores]
    controls.request(config.state, "test", json.dumps(stored))
    return described | {"scores": scores}


def export(
    config: Config,
    evaluation_name: str,
    job_name: str | None,
    target: Path,
    test: str | None,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Copies an evaluation's checkpoint to the target with its card, and returns the card.

    With `test`, the copy is also scored on that data. If anything fails, the target stays as it was.
    """
    target = absolute(target)
    require_outside_copies(config.state, target)
    with open_database(config.state) as db:
        scored = ScoredCheckpoint.of(db, evaluations.find(db, evaluation_name, job_name), config)
        card = cards.card_of(db, scored, config)
    if test:
        scored.require_current("a test")
    with export_folder.replacing(target) as draft:
        copy = scored.copy_to(draft)
        if copy.lacking:
            files = counted(copy.lacking, "file")
            say(f"warning: {files} that came after it was scored had gone before it could be copied")
        card["files"] = cards.describe_files(draft)
        card["test"] = score_on_test_data(scored, config, copy.path, test, say) if test else None
        export_folder.write_card(draft, card)
    return card
