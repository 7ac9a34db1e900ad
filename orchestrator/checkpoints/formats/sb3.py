"""Stable-Baselines3's zips, and the statistics of `VecNormalize` that are saved apart from them."""

import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from orchestrator.checkpoints.candidate import FILE, Candidate
from orchestrator.checkpoints.formats import zips
from orchestrator.checkpoints.formats.base import Format, Incomplete, Metadata, NotACheckpoint, as_step
from orchestrator.checkpoints.sources.base import SourcePath
from orchestrator.core import limits

if TYPE_CHECKING:
    from orchestrator.config.jobs import Job

POLICY = "policy.pth"
NO_STATISTICS = (
    "the agent was trained behind VecNormalize, but its statistics are missing; save them, as "
    "CheckpointCallback(save_vecnormalize=True) does, or name the file in `normalize`. "
    "If only rewards were normalised, set normalize = false"
)
_BY_THE_CALLBACK = re.compile(r"(.+)(_\d+_steps)\.zip", re.DOTALL)
_USUAL_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")


def statistics_names(name: str) -> list[str]:
    """Returns the names that the statistics of the agent of that name may have, the likeliest first."""
    if saved := _BY_THE_CALLBACK.fullmatch(name):
        return [f"{saved[1]}_vecnormalize{saved[2]}.pkl"]
    stem = name.removesuffix(".zip")
    folder, slash, _ = name.rpartition("/")
    for_this_agent = [f"{stem}_{usual}" for usual in _USUAL_NAMES]
    for_the_folder = [folder + slash + usual for usual in _USUAL_NAMES]
    return for_this_agent + for_the_folder


def _require_whole_pickle(path: SourcePath) -> None:
    """Raises Incomplete if a pickle is cut short or damaged."""
    # The import needs NumPy, which the reading commands are spared.
    from orchestrator.checkpoints.parsers.pickles import read_inert

    try:
        with path.open() as file:
            read_inert(file)
    except ValueError:
        raise Incomplete(f"{path.name} is cut short or damaged") from None


def _others_have_statistics(directory: SourcePath, candidate: Candidate) -> bool:
    """Returns whether the agent's folder has statistics of other steps, or from the end of training."""
    saved = _BY_THE_CALLBACK.fullmatch(candidate.name.rpartition("/")[2])
    folder = directory / candidate.folder if candidate.folder else directory
    names = [entry.name for entry in folder.entries()]
    if not saved:
        return False
    return any(name.startswith(f"{saved[1]}_vecnormalize_") or name in _USUAL_NAMES for name in names)


class AgentZip(Format):
    """The zip of a Stable-Baselines3 agent, with its statistics if they were saved."""

    name = "sb3"
    backend = "orchestrator.backends.torch.sb3.backend"
    named_like = r"_\d+_steps\.zip"
    shares_its_names = True

    def companions_of(self, name: str, others: Collection[str]) -> list[str]:
        if not name.endswith(".zip"):
            return []
        present = [statistics for statistics in statistics_names(name) if statistics in others]
        return present[:1]

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        path = directory / candidate.name
        if candidate.grouping != FILE or zips.first_member(path) != "data":
            return None
        with zips.open_whole(path) as archive:
            if POLICY not in archive.namelist() or archive.getinfo("data").file_size > limits.HEADER_BYTES:
                raise NotACheckpoint
            data = json.loads(archive.read("data"))
        agent_file = candidate.file(candidate.name)
        statistics = next((file for file in candidate.files if file != agent_file), None)
        if statistics:
            _require_whole_pickle(directory / statistics.name)
        # An agent that replays its experience keeps that observation whether or not it was normalised.
        is_on_policy = "gae_lambda" in data
        was_normalised = data.get("_last_original_obs") is not None
        is_lacking = (
            not statistics and was_normalised and (is_on_policy or _others_have_statistics(directory, candidate))
        )
        statistics_may_follow = was_normalised and (
            not statistics or not agent_file or statistics.mtime_ns < agent_file.mtime_ns
        )
        rate = data.get("learning_rate")
        return Metadata(
            self,
            as_step(data.get("num_timesteps")),
            rate if isinstance(rate, float) else None,
            must_settle=statistics_may_follow,
            lacks_companion=is_lacking,
            planned_step=as_step(data.get("_total_timesteps")),
        )

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        zips.verify(directory / candidate.name)

    def why_companion_is_needed(self, job: "Job") -> str | None:
        return NO_STATISTICS if job.loads_models and getattr(job, "normalize", False) is None else None

    def stable_names(self, candidate: Candidate, stem: str) -> dict[str, str]:
        statistics = {f"{stem}_vecnormalize.pkl": file.name for file in candidate.files if file.name != candidate.name}
        return super().stable_names(candidate, stem) | statistics
