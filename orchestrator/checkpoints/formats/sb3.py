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
    """Where the statistics of the agent of that name may be, the likeliest first."""
    if saved := _BY_THE_CALLBACK.fullmatch(name):
        return [f"{saved[1]}_vecnormalize{saved[2]}.pkl"]
    stem, (folder, slash, _) = name.removesuffix(".zip"), name.rpartition("/")
    return [*(f"{stem}_{each}" for each in _USUAL_NAMES), *(folder + slash + each for each in _USUAL_NAMES)]


def _require_end(path: SourcePath) -> None:
    from orchestrator.checkpoints.parsers.pickles import (
        read_inert,  # It needs NumPy, which the reading commands are spared.
    )

    try:
        with path.open() as file:
            read_inert(file)
    except ValueError:
        raise Incomplete(f"{path.name} is cut short or damaged") from None


def _others_have_statistics(directory: SourcePath, candidate: Candidate) -> bool:
    """Returns whether the agent's folder has those of other steps, or those from the end of training."""
    saved = _BY_THE_CALLBACK.fullmatch(candidate.name.rpartition("/")[2])
    names = [entry.name for entry in (directory / candidate.folder if candidate.folder else directory).entries()]
    return bool(saved and any(name.startswith(f"{saved[1]}_vecnormalize_") or name in _USUAL_NAMES for name in names))


class AgentZip(Format):
    name, backend = "sb3", "orchestrator.backends.torch.sb3.backend"
    named_like, shares_its_names = r"_\d+_steps\.zip", True

    def companions_of(self, name: str, others: Collection[str]) -> list[str]:
        return [each for each in statistics_names(name) if each in others][:1] if name.endswith(".zip") else []

    def examine(self, directory: SourcePath, candidate: Candidate) -> Metadata | None:
        path = directory / candidate.name
        if candidate.grouping != FILE or zips.first_member(path) != "data":
            return None
        with zips.open_whole(path) as archive:
            if POLICY not in archive.namelist() or archive.getinfo("data").file_size > limits.HEADER_BYTES:
                raise NotACheckpoint
            data = json.loads(archive.read("data"))
        own = candidate.file(candidate.name)
        statistics = next((file for file in candidate.files if file != own), None)
        if statistics:
            _require_end(directory / statistics.name)
        # An agent that replays its experience keeps that observation whether or not it was normalised.
        is_on_policy = "gae_lambda" in data
        was_normalised = data.get("_last_original_obs") is not None
        is_lacking = (
            not statistics and was_normalised and (is_on_policy or _others_have_statistics(directory, candidate))
        )
        may_follow = was_normalised and (not statistics or not own or statistics.mtime_ns < own.mtime_ns)
        rate = data.get("learning_rate")
        return Metadata(
            self,
            as_step(data.get("num_timesteps")),
            rate if isinstance(rate, float) else None,
            must_settle=may_follow,
            lacks_companion=is_lacking,
        )

    def verify(self, directory: SourcePath, candidate: Candidate) -> None:
        zips.verify(directory / candidate.name)

    def why_companion_is_needed(self, job: "Job") -> str | None:
        return NO_STATISTICS if job.loads_models and getattr(job, "normalize", False) is None else None

    def stable_names(self, candidate: Candidate, stem: str) -> dict[str, str]:
        statistics = {f"{stem}_vecnormalize.pkl": file.name for file in candidate.files if file.name != candidate.name}
        return super().stable_names(candidate, stem) | statistics
