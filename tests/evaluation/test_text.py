import jiwer
import numpy as np
import pytest
import sacrebleu
import tensorflow as tf
from rouge_score.rouge_scorer import RougeScorer

from orchestrator.analysis.paired import values_of
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.evaluation.metrics import text
from tests.support.inprocess import Scorer
from tests.support.models import save_identity

WORDS = ["</s>", "the", "cat", "sat", "on", "a", "mat", "naïve", "dog", "ran"]
PLAIN = "\n".join(WORDS).encode()
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(1, 10, (23, 12))
LABELS[np.arange(23), RANDOM.integers(6, 12, 23)] = 0
GUESSES = np.where(RANDOM.random(LABELS.shape) < 0.8, LABELS, RANDOM.integers(0, 10, LABELS.shape))


def sentences(ids):
    return [" ".join(WORDS[index] for index in row).partition("</s>")[0].strip() for row in ids]


def expected(references, hypotheses):
    # rouge-score would cut "naïve" in two.
    plain = [[text.replace("ï", "i") for text in texts] for texts in (references, hypotheses)]
    rouge = [RougeScorer(["rouge1", "rouge2", "rougeL"]).score(*pair) for pair in zip(*plain, strict=True)]
    return {
        "bleu": sacrebleu.corpus_bleu(hypotheses, [references]).score,
        "chrf": sacrebleu.corpus_chrf(hypotheses, [references]).score,
        "wer": jiwer.wer(references, hypotheses),
        "cer": jiwer.cer(references, hypotheses),
    } | {kind.replace("L", "_l"): np.mean([each[kind].fmeasure for each in rouge]) for kind in rouge[0]}


def scorer(folder, vocabulary=PLAIN, metrics=("bleu",), arrays=None, **keys):
    (folder / "words.txt").write_bytes(vocabulary)
    save_identity(folder / "m.keras", (12, 10))
    arrays = {"x": np.eye(10)[GUESSES], "y": LABELS} | (arrays or {})
    return Scorer(folder, arrays=arrays, metrics=list(metrics), vocabulary="words.txt", end_token="</s>", **keys)


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_scores_equal_the_libraries_on_the_whole_corpus(tmp_path, batch_size):
    wanted = expected(sentences(LABELS), sentences(GUESSES))
    score = scorer(tmp_path, metrics=wanted, batch_size=batch_size)
    assert score("m.keras") == pytest.approx(wanted, rel=1e-9)
    assert score.artifact("bleu_signature").read_text().startswith("nrefs:1|case:mixed|eff:no|tok:13a")


def test_a_weight_counts_like_that_many_copies(tmp_path):
    weights = np.arange(23) % 3
    wanted = expected(sentences(LABELS.repeat(weights, 0)), sentences(GUESSES.repeat(weights, 0)))
    assert scorer(tmp_path, metrics=wanted, arrays={"weight": weights})("m.keras") == pytest.approx(wanted, rel=1e-9)


@pytest.mark.parametrize(
    "content",
    [
        "\r\n".join([*WORDS, "", ""]).encode("utf-8-sig"),
        "\n".join(WORDS).encode("utf-16"),
        "\n\n".join(WORDS).encode(),
        "\n".join([*WORDS, "  "]).encode(),
        "".join(f"{word} \t-1.5\n" for word in WORDS).encode(),
    ],
)
def test_vocabularies_as_people_save_them_mean_the_same(tmp_path, content):
    assert scorer(tmp_path, content, ["chrf"])("m.keras") == scorer(tmp_path, metrics=["chrf"])("m.keras")


def test_a_title_that_would_shift_every_token_is_an_error(tmp_path):
    with pytest.raises(EvaluationError, match=r"11 lines, but the model has 10 classes; line 1 \('My words'\)"):
        scorer(tmp_path, "\n".join(["My words", *WORDS]).encode())("m.keras")


def test_the_label_error_rate_equals_tensorflows(tmp_path):
    logits, labels = RANDOM.normal(size=(9, 14, 5)).astype("float32"), RANDOM.integers(4, size=(9, 6))
    labels[::2, 4:] = -1
    decoded = tf.nn.ctc_greedy_decoder(logits.transpose(1, 0, 2), [14] * 9)[0][0]
    wanted = np.mean(tf.edit_distance(decoded, tf.RaggedTensor.from_tensor(labels, padding=-1).to_sparse()))
    save_identity(tmp_path / "m.keras", (14, 5))
    (tmp_path / "letters.txt").write_text("a\nb\nc\nd\n")
    as_text = np.array(["".join("abcd"[index] for index in row if index >= 0) for row in labels])
    for given in (labels, as_text):
        score = Scorer(
            tmp_path,
            arrays={"x": logits, "y": given},
            metrics=["label_error_rate"],
            vocabulary="letters.txt",
            batch_size=4,
        )
        assert score("m.keras")["label_error_rate"] == pytest.approx(wanted)


def test_a_missing_extra_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "find_spec", lambda _: None)
    with pytest.raises(JobError, match="pip install sacrebleu"):
        scorer(tmp_path)


@pytest.mark.parametrize("name", ["bleu", "chrf", "wer", "cer"])
def test_the_error_of_a_corpus_score_is_that_of_a_bootstrap(tmp_path, name):
    references, hypotheses = np.array(sentences(LABELS)), np.array(sentences(GUESSES))
    of_corpus = {
        "bleu": lambda right, given: sacrebleu.corpus_bleu(given, [right]).score,
        "chrf": lambda right, given: sacrebleu.corpus_chrf(given, [right]).score,
        "wer": jiwer.wer,
        "cer": jiwer.cer,
    }[name]
    draws = np.random.default_rng(0).integers(0, 23, (300, 23))
    spread = np.std([of_corpus(references[rows].tolist(), hypotheses[rows].tolist()) for rows in draws])
    score = scorer(tmp_path, metrics=[name])
    found = score("m.keras")[name]
    values = values_of(score.result.outcomes["default", name])
    assert values.mean() == pytest.approx(found)
    assert values.std() / np.sqrt(23) == pytest.approx(spread, rel=0.15)
