"""Plays one recorded episode again, and draws it."""

import math
import tempfile
from pathlib import Path

from orchestrator.config.jobs import EpisodesJob
from orchestrator.config.schema import Config
from orchestrator.core.errors import OrchestratorError, short_list
from orchestrator.core.files.outputs import write_output
from orchestrator.protocol.messages import REPLAY, Episode, Replay
from orchestrator.reports.episode_errors import Row, reward_of
from orchestrator.store.connection.reader import open_database
from orchestrator.store.read import evaluations, example_records
from orchestrator.store.read.evaluations import Evaluation
from orchestrator.tools.oneoff import require_result, worker_pool
from orchestrator.tools.scored_copies import ScoredCheckpoint


def _choose_episode(evaluation: Evaluation, episodes: list[Row], seed: int | None) -> Row:
    if seed is None:
        return min(episodes, key=reward_of)
    for episode in episodes:
        if episode["seed"] == seed:
            return episode
    seeds = short_list(episode["seed"] for episode in episodes)
    raise OrchestratorError(f"evaluation {evaluation.id} played no episode with seed {seed}; its seeds are {seeds}")


def _require_same(played: Episode, recorded: Row) -> None:
    """Raises OrchestratorError unless the episode went as it did when it was recorded."""
    reward = math.nan if recorded["reward"] is None else recorded["reward"]
    are_both_nan = math.isnan(played.reward) and math.isnan(reward)
    if played.length != recorded["length"] or not (are_both_nan or math.isclose(played.reward, reward, rel_tol=1e-6)):
        raise OrchestratorError(
            f"seed {played.seed} earned {reward:.7g} in {recorded['length']} steps when it was recorded, but "
            f"{played.reward:.7g} in {played.length} now, so this is another episode and nothing was written; have "
            "the environment draw its random numbers from the seed that `reset` gets, and none in `render`"
        )


def replay(config: Config, name: str, job: str | None, seed: int | None, output: Path) -> tuple[Evaluation, Episode]:
    """Writes an evaluation's worst episode as a GIF, or the one with that seed, and returns what was played."""
    with open_database(config.state) as db:
        evaluation = evaluations.find(db, name, job)
        scored = ScoredCheckpoint.of(db, evaluation, config)
        episodes = example_records.episodes(db, evaluation.id)
    scored.require_current("a replay")
    if not isinstance(config.jobs[evaluation.job], EpisodesJob):
        raise OrchestratorError(f'only a job of kind "episodes" can be replayed, and {evaluation.job!r} is none')
    recorded = _choose_episode(evaluation, episodes, seed)
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as folder, worker_pool(config.settings) as pool:
        artifacts = Path(folder, "artifacts")
        path = scored.copy_to(Path(folder, "checkpoint")).path
        errand = Replay(recorded["episode"])
        report = scored.run(pool, config, path, artifacts=artifacts, errand=errand, seed=episodes[0]["seed"])
        (played,) = require_result(report).episodes
        _require_same(played, recorded)
        write_output(output, (artifacts / REPLAY).read_bytes(), "gif", config.state)
    return evaluation, played
