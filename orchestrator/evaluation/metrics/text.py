"""Text metrics, from the field's own libraries. Corpus scores add up counts, so batching cannot matter."""

import re
import unicodedata
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config import metric_names
from orchestrator.config.jobs import DatasetJob
from orchestrator.core import limits
from orchestrator.core.errors import EvaluationError, JobError, missing_extra
from orchestrator.evaluation.metrics import classification
from orchestrator.evaluation.metrics.base import EachExample, MeanOfExamples, Metric, require_weight
from orchestrator.evaluation.metrics.decoding import Decoder
from orchestrator.evaluation.metrics.view import View

Texts = Callable[[View], tuple[list[str], list[str]]]
# Thai, Lao, Burmese, Khmer, kana and Han.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]")
_NUDGE = 1e-5
_ROUGE_TYPES = {"rouge1": "rouge1", "rouge2": "rouge2", "rouge_l": "rougeL"}


class _OfCounts(Metric):
    """A score that follows from counts which are added up over the examples."""

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        self._totals: Any = 0.0
        self._weight = 0.0
        self._examples = 0
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    @abstractmethod
    def _count(self, references: list[str], hypotheses: list[str]) -> np.ndarray:
        """Returns a row of counts for each example."""

    @abstractmethod
    def _score(self, totals: np.ndarray) -> float:
        """Returns the score of these totals."""

    def update(self, view: View) -> None:
        counts = self._count(*self._texts(view))
        weights = view.example_weights
        self._totals += weights @ counts
        self._weight += weights.sum()
        self._examples += len(counts)
        if self._examples <= limits.PAIRED_EXAMPLES:
            self._parts.append((counts, weights))

    def result(self) -> float:
        require_weight(self._weight)
        return self._score(self._totals)

    def each_example(self) -> EachExample:
        """Maps the examples' counts onto the score's tangent at their mean, so a t interval is the delta method."""
        if self._examples > limits.PAIRED_EXAMPLES:
            return None
        counts, weights = map(np.concatenate, zip(*self._parts, strict=True))
        totals = self._totals
        slopes = [
            (self._score(totals + nudge) - self._score(totals - nudge)) / (2 * nudge.sum()) if nudge.any() else 0.0
            for nudge in np.diag(totals * _NUDGE)
        ]
        return self.result() + (counts * self._weight - totals) @ slopes, weights


class Corpus(_OfCounts):
    """BLEU or chrF. Only sacrebleu's per-sentence counts allow weights and streaming."""

    def __init__(self, texts: Texts, name: str, **options: Any) -> None:
        import sacrebleu

        super().__init__(texts)
        self._scorer = sacrebleu.BLEU(force=True, **options) if name == "bleu" else sacrebleu.CHRF()

    def _count(self, references: list[str], hypotheses: list[str]) -> np.ndarray:
        return np.array(self._scorer._extract_corpus_statistics(hypotheses, [references]))

    def _score(self, totals: np.ndarray) -> float:
        return float(self._scorer._compute_score_from_stats(totals.tolist()).score)

    def signature(self) -> str:
        return str(self._scorer.get_signature())


class ErrorRate(_OfCounts):
    """The word or character error rate: all edits over the length of all references."""

    def __init__(self, texts: Texts, name: str) -> None:
        import jiwer

        super().__init__(texts)
        self._align = jiwer.process_words if name == "wer" else jiwer.process_characters

    def _count(self, references: list[str], hypotheses: list[str]) -> np.ndarray:
        rows = []
        for reference, hypothesis in zip(references, hypotheses, strict=True):
            counts: Any = self._align([reference], [hypothesis])
            missed = counts.substitutions + counts.deletions
            rows.append([missed + counts.insertions, missed + counts.hits])
        return np.array(rows)

    def _score(self, totals: np.ndarray) -> float:
        edits, length = totals
        if not length:
            raise EvaluationError("every reference is empty; check the labels and `end_token`")
        return float(edits / length)


class _WordTokenizer:
    """A tokeniser for ROUGE. For English it equals rouge-score's own, which drops all other letters.

    In a script that has no spaces, each character is a word.
    """

    def tokenize(self, text: str) -> list[str]:
        lowered = unicodedata.normalize("NFC", text).lower()
        spaced = "".join(letter if unicodedata.category(letter)[0] in "LMN" else " " for letter in lowered)
        return _UNSPACED.sub(r" \g<0> ", spaced).split()


def _rouge(texts: Texts, name: str) -> Metric:
    """Returns a metric for the mean of each example's ROUGE F-measure."""
    from rouge_score.rouge_scorer import RougeScorer

    kind = _ROUGE_TYPES[name]
    scorer = RougeScorer([kind], tokenizer=_WordTokenizer())

    def scores(view: View) -> tuple[np.ndarray, np.ndarray]:
        references, hypotheses = texts(view)
        values = [scorer.score(*pair)[kind].fmeasure for pair in zip(references, hypotheses, strict=True)]
        return np.array(values, float), view.example_weights

    return MeanOfExamples(scores)


def _label_error_rate(decoder: Decoder) -> Metric:
    """Returns a metric for the mean edit distance over the reference's length, as in the CTC paper."""
    from rapidfuzz.distance import Levenshtein

    def rates(view: View) -> tuple[np.ndarray, np.ndarray]:
        pairs = decoder.comparable(view)
        values = [Levenshtein.distance(reference, guess) / max(len(reference), 1) for reference, guess in pairs]
        return np.array(values), view.example_weights

    return MeanOfExamples(rates)


def _exact_match(decoder: Decoder) -> Metric:
    """Returns a metric for the share of examples that are wholly right, after decoding if they need it."""

    def matches(view: View) -> tuple[np.ndarray, np.ndarray]:
        if not decoder.is_needed_for(view):
            return classification.exact_match(view)
        return np.array([reference == guess for reference, guess in decoder.comparable(view)]), view.example_weights

    return MeanOfExamples(matches)


def metrics_for(job: DatasetJob, base: Path) -> dict[str, Callable[..., Metric]]:
    """Returns the makers of the text metrics by name, if the job has any. Raises JobError if a library is missing."""
    names = [entry.name for entry in job.metric_entries]
    wanted = [name for name in names if name in metric_names.TEXT]
    if not wanted and "exact_match" not in names:
        return {}
    if wanted and not all(map(find_spec, ("sacrebleu", "jiwer", "rouge_score", "rapidfuzz"))):
        raise JobError(missing_extra("text", "sacrebleu jiwer rouge-score", f"the metric {wanted[0]}"))
    decoder = Decoder(job, base)

    def texts(view: View) -> tuple[list[str], list[str]]:
        view.texts = view.texts or decoder.texts(view)
        return view.texts

    makers: dict[str, Callable[..., Metric]] = {
        "label_error_rate": partial(_label_error_rate, decoder),
        "exact_match": partial(_exact_match, decoder),
    }
    for kind, names_of_kind in ((Corpus, ("bleu", "chrf")), (ErrorRate, ("wer", "cer")), (_rouge, _ROUGE_TYPES)):
        makers |= {name: partial(kind, texts, name) for name in names_of_kind}
    return makers
