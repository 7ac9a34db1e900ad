"""Decides, once for a job, whether a model's outputs are logits or probabilities."""

from collections.abc import Callable

import numpy as np

from orchestrator.errors import EvaluationError
from orchestrator.models.base import Model

_ADVICE = "set logits = true or false"


class Reconsidered(Exception):
    """A later batch showed the first guess to be wrong, so the pass starts again."""


def _in_range(scores: np.ndarray) -> bool:
    return bool(scores.min() >= -1e-6 and scores.max() <= 1 + 1e-6)


def _look_like_probabilities(scores: np.ndarray) -> bool:
    return _in_range(scores) and (scores.shape[-1] == 1 or bool(np.abs(scores.sum(-1) - 1).max() < 1e-2))


class Reading:
    def __init__(self, model: Model, configured: bool | None, earlier: bool | None, log: Callable[[str], None]) -> None:
        self._model, self._configured, self._earlier, self._log = model, configured, earlier, log
        self.decided = earlier if configured is None else None

    def are_logits(self, scores: np.ndarray) -> bool:
        if self._configured is not None:
            return self._configured
        if self.decided is None:
            self.decided = self._guess(scores)
            self._log(
                f"outputs are read as {'logits' if self.decided else 'probabilities'}; to override that, {_ADVICE}"
            )
        if self.decided and self._model.ending == "probabilities":
            raise EvaluationError(
                f"this model ends in probabilities, but the job's earlier ones gave logits; {_ADVICE}, or use two jobs"
            )
        if not self.decided and self._model.ending != "probabilities" and not _look_like_probabilities(scores):
            if self._earlier is not None:
                raise EvaluationError(
                    f"these outputs are not probabilities, but the job's earlier ones were; {_ADVICE}"
                )
            self.decided = self._guess(scores)
            self._log("a later batch shows that the outputs are logits")
            raise Reconsidered
        return self.decided

    def _guess(self, scores: np.ndarray) -> bool:
        by_loss, is_single = self._model.loss_takes_logits(), scores.shape[-1] == 1
        if self._model.ending == "probabilities":
            return False
        if by_loss:
            return True
        if not _look_like_probabilities(scores):
            if is_single and by_loss is False:
                raise EvaluationError(
                    f"the model's loss takes probabilities, but its outputs leave the range 0 to 1; {_ADVICE}"
                )
            return True
        # A young model's one logit may well lie within 0 to 1, but it does not fill that range.
        is_narrow = scores.min() > 0.25 or scores.max() < 0.75
        return bool(is_single and self._model.ending == "linear" and by_loss is None and is_narrow)
