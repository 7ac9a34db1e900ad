"""Text metrics, from the field's own libraries. Corpus scores add up counts, so batching cannot matter."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config import metric_names
from orchestrator.config.schema import Job
from orchestrator.errors import EvaluationError, JobError, missing_extra
from orchestrator.evaluators.metrics.base import Mean, Metric, require_weight
from orchestrator.evaluators.metrics.decoding import Decoder
from orchestrator.evaluators.metrics.view import View

Texts = Callable[[View], tuple[list[str], list[str]]]
_ROUGE_TYPES = {"rouge1": "rouge1", "rouge2": "rouge2", "rouge_l": "rougeL"}


class Corpus(Metric):
    """BLEU or chrF. Only sacrebleu's per-sentence counts allow weights and streaming."""

    def __init__(self, texts: Texts, name: str) -> None:
        import sacrebleu

        self._texts, self._scorer = texts, sacrebleu.BLEU(force=True) if name == "bleu" else sacrebleu.CHRF()
        self._counts: Any = 0.0
        self._weight = 0.0

    def update(self, view: View) -> None:
        references, hypotheses = self._texts(view)
        weights = view.weights_for((len(references),))
        self._counts += weights @ np.array(self._scorer._extract_corpus_statistics(hypotheses, [references]))
        self._weight += weights.sum()

    def result(self) -> float:
        require_weight(self._weight)
        return float(self._scorer._compute_score_from_stats(self._counts.tolist()).score)

    def signature(self) -> str:
        return str(self._scorer.get_signature())


class ErrorRate(Metric):
    """All edits over the length of all references."""

    def __init__(self, texts: Texts, name: str) -> None:
        import jiwer

        self._texts, self._align = texts, jiwer.process_words if name == "wer" else jiwer.process_characters
        self._edits = self._length = 0.0

    def update(self, view: View) -> None:
        references, hypotheses = self._texts(view)
        weights = view.weights_for((len(references),))
        for weight in np.unique(weights):
            rows = np.flatnonzero(weights == weight)
            counts: Any = self._align([references[row] for row in rows], [hypotheses[row] for row in rows])
            self._edits += weight * (counts.substitutions + counts.deletions + counts.insertions)
            self._length += weight * (counts.substitutions + counts.deletions + counts.hits)

    def result(self) -> float:
        if not self._length:
            raise EvaluationError("every reference is empty; check the labels and `end_token`")
        return float(self._edits / self._length)


def _rouge(texts: Texts, name: str) -> Metric:
    from rouge_score.rouge_scorer import RougeScorer

    kind = _ROUGE_TYPES[name]
    scorer = RougeScorer([kind])
    return Mean(
        lambda view: np.array([scorer.score(*pair)[kind].fmeasure for pair in zip(*texts(view), strict=True)], float)
    )


def _label_error_rate(decoder: Decoder) -> Metric:
    """The mean of each example's edit distance over its reference's length, as in the CTC paper."""
    from rapidfuzz.distance import Levenshtein

    def rates(view: View) -> np.ndarray:
        references, hypotheses = decoder.sequences(view)
        pairs: Any = zip(
            *decoder.texts(view) if isinstance(references[0], str) else (references, hypotheses), strict=True
        )
        return np.array([Levenshtein.distance(reference, guess) / max(len(reference), 1) for reference, guess in pairs])

    return Mean(rates)


def metrics_for(job: Job, base: Path) -> dict[str, Callable[[], Metric]]:
    wanted = [name for name in job.metrics if name in metric_names.TEXT]
    if not wanted:
        return {}
    if not all(map(find_spec, ("sacrebleu", "jiwer", "rouge_score", "rapidfuzz"))):
        raise JobError(missing_extra("text", "sacrebleu jiwer rouge-score", f"the metric {wanted[0]}"))
    decoder = Decoder(job, base)

    def texts(view: View) -> tuple[list[str], list[str]]:
        view.texts = view.texts or decoder.texts(view)
        return view.texts

    makers: dict[str, Callable[[], Metric]] = {"label_error_rate": partial(_label_error_rate, decoder)}
    for kind, names in ((Corpus, ("bleu", "chrf")), (ErrorRate, ("wer", "cer")), (_rouge, _ROUGE_TYPES)):
        makers |= {name: partial(kind, texts, name) for name in names}
    return makers
