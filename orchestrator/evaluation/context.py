"""The context that a `python` job gets for each checkpoint."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.formats.transformers import Transformers
from orchestrator.core import limits
from orchestrator.core.errors import EvaluationError
from orchestrator.evaluation.record.own_examples import OwnExamples
from orchestrator.evaluation.returned import as_number
from orchestrator.protocol.messages import Episode
from orchestrator.runtime.attempt import Attempt


def _episode_field(convert: Callable[[float], Any], value: Any, name: str) -> Any:
    """Checks and converts an optional field of an episode. None stays None."""
    if value is None:
        return None
    number = as_number(value, f"an episode's {name}")
    if convert is int and not abs(number) < 2**63:
        raise EvaluationError(f"an episode's {name} must be a whole number of 64 bits, not {value}")
    # A large integer would lose digits as a float.
    return convert(value if isinstance(value, int) else number)


class Context:
    """Lets a user's function restore one checkpoint and report on it. See `docs/reference/python.md`."""

    def __init__(self, attempt: Attempt, restore: Callable[[Any], None], examples: OwnExamples) -> None:
        self._examples = examples
        self._attempt = attempt
        self._restore = restore
        self.checkpoint: Path = attempt.request.checkpoint.path
        # `from_pretrained` takes a folder, and a run's final model lies in none of its own.
        if attempt.request.checkpoint.format == Transformers.name and not self.checkpoint.is_dir():
            self.checkpoint = self.checkpoint.parent
        self.step: int | None = attempt.request.step
        self.run: str = attempt.request.run
        self.seed: int = attempt.request.seed
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.random.set_seed(self.seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(self.seed)

    @property
    def artifacts(self) -> Path:
        """Returns the folder for this evaluation's files, and creates it if need be."""
        self._attempt.request.artifacts.mkdir(parents=True, exist_ok=True)
        return self._attempt.request.artifacts

    def restore(self, model: Any) -> None:
        """Loads the checkpoint's weights into the model."""
        with self._attempt.phase("restore"):
            self._restore(model)

    def progress(self, done: float, total: float | None = None) -> None:
        """Reports how much of the evaluation is done."""
        self._attempt.progress(as_number(done, "`done`"), None if total is None else as_number(total, "`total`"))

    def episode(
        self,
        reward: float,
        length: int | None = None,
        *,
        seed: int | None = None,
        seconds: float | None = None,
        terminated: bool | None = None,
        truncated: bool | None = None,
    ) -> None:
        """Records one finished episode. Raises EvaluationError if a value is no number, or there are too many."""
        episodes = self._attempt.result.episodes
        if len(episodes) >= limits.EPISODES_PER_RESULT:
            raise EvaluationError(f"the job recorded over {limits.EPISODES_PER_RESULT} episodes, which is the limit")

        episodes.append(
            Episode(
                as_number(reward, "an episode's reward"),
                _episode_field(int, length, "length"),
                _episode_field(int, seed, "seed"),
                _episode_field(float, seconds, "seconds"),
                _episode_field(bool, terminated, "terminated"),
                _episode_field(bool, truncated, "truncated"),
            )
        )
        self._attempt.progress(len(episodes), None)

    def example(self, id: int | str, **values: Any) -> None:
        """Records one example's numbers and texts. Raises EvaluationError if its id has been recorded before."""
        self._examples.add(id, values)

    def log(self, message: object) -> None:
        self._attempt.log(message)
