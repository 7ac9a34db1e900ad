"""Seeded simulations in which the truth is known."""

import numpy as np
import pytest
from sklearn import metrics as sk

from orchestrator.analysis import intervals
from orchestrator.analysis.examples import Examples
from orchestrator.analysis.intervals import Sample
from orchestrator.analysis.measures import Measure, sample_of
from orchestrator.analysis.selection import Contest
from orchestrator.protocol.records import LABEL, RecordHeader

TRIALS = 300


def contest(outcomes):
    samples = [Sample.of_mean(row.astype(float), np.ones(len(row))) for row in outcomes]
    return Contest([each.value for each in samples], np.array([each.terms for each in samples]), samples[0])


def checkpoints(random, kind, lead=0.0, count=50, examples=1000):
    """Examples differ in how hard they are, which every checkpoint shares. The lead is in paired standard errors."""
    if kind == "losses":
        outcomes = random.normal(size=examples) * 3 + random.normal(size=(count, examples))
        outcomes[0] += lead * np.sqrt(2 / examples)
        return outcomes
    chances = np.tile(random.choice([0.5, 1.0], examples), (count, 1))
    # Half the examples are coin flips, so a difference has the variance 1/4, and those bear the whole lead.
    chances[0] += (chances[0] < 1) * 2 * lead * np.sqrt(0.25 / examples)
    return random.random(chances.shape) < chances


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["losses", "right or wrong"])
def test_fifty_equally_good_checkpoints_are_all_tied_and_the_winners_luck_is_estimated(kind):
    random, all_tied, errors = np.random.default_rng(0), [], []
    for _ in range(TRIALS):
        found = contest(outcomes := checkpoints(random, kind))
        all_tied.append(found.tied_with_the_first().all())
        luck = outcomes.mean(1).max() - outcomes.mean()
        errors.append(found.optimism(range(50), np.zeros(0)) / luck)
    assert 0.92 <= np.mean(all_tied) <= 0.98
    assert np.mean(errors) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["losses", "right or wrong"])
def test_one_that_leads_by_five_paired_standard_errors_stands_alone(kind):
    random = np.random.default_rng(1)
    found = (contest(checkpoints(random, kind, lead=5)).tied_with_the_first() for _ in range(TRIALS))
    assert np.mean([is_tied[0] and is_tied.sum() == 1 for is_tied in found]) >= 0.9


def test_a_hopeless_checkpoint_breaks_no_tie_among_the_others_and_a_clear_winner_is_not_flattered():
    random, all_tied = np.random.default_rng(2), []
    for _ in range(100):
        is_tied = contest(checkpoints(random, "losses", lead=-30)).tied_with_the_first()
        all_tied.append(is_tied[1:].all() and not is_tied[0])
    assert np.mean(all_tied) >= 0.9
    assert contest(checkpoints(random, "losses", lead=30)).optimism(range(50), np.zeros(0)) < 1e-9


def test_rivals_whose_examples_were_not_read_count_for_the_winners_luck():
    """Those that were read include early checkpoints, which differ from the rest far more than the leaders do."""
    random, ratios = np.random.default_rng(5), []
    for _ in range(40):
        late = checkpoints(random, "losses", count=400)
        early = late[:30] - 5 + random.normal(size=(30, 1000)) * 4
        found = contest(np.vstack([late[:20], early]))
        ratios.append(found.optimism(range(50), late[20:].mean(1)) / (late.mean(1).max() - late.mean()))
    assert np.mean(ratios) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("is_binary", [True, False])
def test_grouped_intervals_cover_the_truth_where_ungrouped_ones_do_not(is_binary):
    random, covered = np.random.default_rng(3), []
    for _ in range(1000):
        groups = np.repeat(np.arange(40), random.integers(5, 40, 40))
        draws = (random.normal(size=40)[groups] + random.normal(size=len(groups)) for _ in "ab")
        a, b = (Sample.of_mean((each > 0) * 1.0 if is_binary else each, np.ones(len(groups))) for each in draws)
        truth, row = 0.5 * is_binary, []
        for own in (groups, None):
            low, high = intervals.score_interval(a.grouped(own))
            row += [low <= truth <= high, intervals.difference_interval(a.grouped(own), b.grouped(own)).tied]
        covered.append(row)
    grouped, grouped_pair, plain, plain_pair = np.mean(covered, 0)
    assert 0.93 <= min(grouped, grouped_pair) <= max(grouped, grouped_pair) <= 0.97
    assert max(plain, plain_pair) < 0.7


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("f1", lambda y, s: sk.f1_score(y, s > 0.5)),
        ("mcc", lambda y, s: sk.matthews_corrcoef(y, s > 0.5)),
        ("balanced_accuracy", lambda y, s: sk.balanced_accuracy_score(y, s > 0.5)),
        ("auc", sk.roc_auc_score),
        ("average_precision", sk.average_precision_score),
        ("r2", sk.r2_score),
    ],
)
def test_metrics_that_are_no_means_get_intervals_that_cover(name, reference):
    random = np.random.default_rng(4)

    def draw(count):
        labels = (random.random(count) < 0.3) * 1
        return labels, labels * 0.6 + 0.2 + random.normal(size=count) * 0.35

    truth, covered = reference(*draw(400_000)), []
    for _ in range(1500):
        labels, scores = draw(600)
        about = RecordHeader(600, "", "regression", 1) if name == "r2" else RecordHeader(600, "", "binary", 2)
        answers = {"prediction": scores if name == "r2" else (scores > 0.5) * 1, "score": scores}
        sample = sample_of(Measure(name), 0, None, Examples(about, "", answers, {LABEL: labels}.get))
        low, high = intervals.score_interval(sample)
        covered.append(low <= truth <= high)
    assert sample.value == pytest.approx(reference(labels, scores))
    assert 0.92 <= np.mean(covered) <= 0.98
