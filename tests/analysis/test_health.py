"""The rules by which a run has gone wrong, on curves whose truth is known."""

import numpy as np
import pytest

from orchestrator.analysis.health import scores, witness
from orchestrator.analysis.health.base import Entry
from orchestrator.analysis.health.quiet import judge_silence, pace_of, usual_last_steps
from orchestrator.analysis.health.worsening import find_fall
from orchestrator.analysis.trainer_curves import LoggedPoint, Place, TrainerCurve, by_step, values_at
from orchestrator.backends.model import digest_of
from orchestrator.checkpoints.steps import epoch_in_name
from orchestrator.protocol.messages import BROKEN_WEIGHTS

DAY = 86_400


def first_fall(values, mode="max", is_reward=False):
    return next((end for end in range(len(values)) if find_fall(values[: end + 1], mode, is_reward=is_reward)), None)


def learning(random, noise, carry, length=40):
    """A curve that rises from 0 to 1, with noise of which each point carries a share over to the next."""
    wobble = [0.0]
    for _ in range(length - 1):
        wobble.append(carry * wobble[-1] + random.normal(0, noise * (1 - carry**2) ** 0.5))
    return 1 - np.exp(-np.arange(length) / 4) + wobble


@pytest.mark.parametrize(
    ("noise", "carry", "is_reward"), [(0.005, 0, False), (0.05, 0, False), (0.02, 0.6, False), (0.2, 0.5, True)]
)
def test_noise_is_no_fall_and_a_collapse_is_one_within_five_checkpoints(noise, carry, is_reward):
    random = np.random.default_rng(0)
    false_alarms = caught = 0
    for _ in range(100):
        curve = learning(random, noise, carry)
        false_alarms += first_fall(list(curve), is_reward=is_reward) is not None
        curve[20:] = abs(random.normal(0, 0.02, 20))
        caught += first_fall(list(curve), is_reward=is_reward) in range(20, 25)
    assert false_alarms <= 1
    assert caught >= 95


def test_a_loss_that_triples_is_a_fall_and_one_that_creeps_is_none():
    falling = [2.0, 1.0, 0.5, 0.3, 0.2, 0.21, 0.2]
    assert find_fall([*falling, 0.6, 0.61, 0.6, 0.62], "min", is_reward=False) == (4, 7)
    assert first_fall([*falling, 0.21, 0.22, 0.22, 0.23, 0.23], "min") is None
    assert first_fall([*falling, 0.6, 0.6, 0.2, 0.2, 0.2], "min") is None


def test_a_run_that_has_recovered_once_is_given_longer_and_not_for_ever():
    recovered = [0.5, 0.9, 0.1, 0.1, 0.9, 0.91, 0.92, 0.92, 0.92, 0.92, 0.92]
    assert first_fall(recovered + [0.15] * 20) == len(recovered) + 9


def entries(times, name="step-{}.pt", stride=100, **fields):
    usual = {
        "state": "done",
        "reason": None,
        "ended_at": 0,
        "value": 1.0,
        "has_broken_weights": False,
        "is_lost": False,
    }
    steps = [stride * (index + 1) for index in range(len(times))]
    return [
        Entry(step, name.format(step), step, saved_at=at, weights=str(step), **usual | fields)
        for step, at in zip(steps, times, strict=True)
    ]


def pace(times, planned_step=None, settings=None, is_told_to_stop=False, logged_at=0, **keys):
    known = {"planned_step": planned_step, "settings": settings or {}, "is_told_to_stop": is_told_to_stop}
    return pace_of(entries(times, **keys), epoch_of=epoch_in_name, logged_at=logged_at, **known)


@pytest.mark.parametrize(("times", "limit"), [([0, 1, 2], 62), ([0, 100, 200, 1000], 1500)])
def test_a_run_is_quiet_after_five_pauses_and_a_minute_and_for_a_day(times, limit):
    assert judge_silence(pace(times), set(), limit - 1) == (None, False, limit)
    assert "may have finished" in judge_silence(pace(times), set(), limit).finding.message
    assert judge_silence(pace(times), set(), limit + DAY).finding is None


def test_a_run_whose_log_grows_is_alive():
    assert judge_silence(pace([0, 1, 2], logged_at=500), set(), 510) == (None, False, 560)


def test_one_save_tells_no_pace():
    assert judge_silence(pace([0]), set(), 100 * DAY).finding is None


def test_a_run_that_is_short_of_its_plan_stays_quiet():
    message = judge_silence(pace([0, 1, 2], planned_step=1000), {300}, 3 * DAY).finding.message
    assert "short of its planned step 1000" in message
    assert "may have finished" not in message


@pytest.mark.parametrize(
    ("known", "has_ended"),
    [
        ({"planned_step": 350}, True),
        ({"is_told_to_stop": True}, True),
        ({"settings": {"train.max_steps": 300}}, True),
        ({"settings": {"max_steps": 20}}, False),
        ({"settings": {"warmup.steps": 300, "max_steps": 5000}}, False),
        ({"settings": {"epochs": 3}, "name": "epoch-{}.pt", "stride": 1}, True),
        ({"settings": {"epochs": 4}, "name": "epoch-{}.pt", "stride": 1}, False),
        ({"settings": {"max_epochs": 4}, "name": "epoch={}.ckpt", "stride": 1}, True),
    ],
)
def test_a_run_that_is_known_to_have_ended_is_not_quiet(known, has_ended):
    silence = judge_silence(pace([0, 1, 2], **known), set(), 100)
    assert (silence.has_ended, silence.finding is None) == (has_ended, has_ended)


@pytest.mark.parametrize(
    ("lengths", "ends"), [([3, 3, 2], {300}), ([3, 2], set()), ([3, 3, 3, 2, 2], {300}), ([9, 2, 2], set())]
)
def test_runs_end_where_most_of_their_siblings_do(lengths, ends):
    assert usual_last_steps([pace(range(length)) for length in lengths], 100) == ends


def test_a_run_is_behind_while_it_keeps_losing():
    lost = entries([0, 1], state="skipped", is_lost=True, ended_at=5)
    assert scores.behind(lost, 6).since.step == 100
    assert scores.behind(lost[:1], 6) is None
    assert scores.behind(lost, 5 + scores.BEHIND_SECONDS) is None
    assert scores.behind(lost + entries(range(10), ended_at=6), 7) is None


@pytest.mark.parametrize(
    ("array", "is_broken"),
    [([1, np.nan], True), ([1, np.inf], True), ([0, -np.inf], False), (np.inf, False), ([1, 2], False)],
)
def test_a_digest_tells_broken_weights_from_masks_and_markers(array, is_broken):
    assert digest_of([np.ones(3, int), np.array(array, "float16")]).startswith(BROKEN_WEIGHTS) == is_broken


def curve(counts, unit="step", name="val_acc", source="log.csv"):
    points = [
        LoggedPoint(count, None, count) if unit == "step" else LoggedPoint(None, count, count) for count in counts
    ]
    return TrainerCurve(name, source, points)


def test_epochs_become_steps_only_where_keras_proves_it():
    epochs = curve(range(3), "epoch")
    assert by_step(epochs, [Place(44, 1, "keras"), Place(132, 3, "keras")]) == [(44, 0), (88, 1), (132, 2)]
    assert by_step(epochs, [Place(88, 1, "keras"), Place(132, 2, "keras")]) == []
    assert by_step(epochs, [Place(1, 1, "torch"), Place(2, 2, "torch")]) == []
    assert by_step(epochs, [Place(500, 500, "hdf5"), Place(1000, 1000, "hdf5")]) == []


@pytest.mark.parametrize(
    ("logged", "places", "expected"),
    [
        (curve([9, 19]), [Place(10, 0, "torch"), Place(20, 1, "torch")], [[9], [19]]),
        (curve(range(3)), [Place(50, 1, "torch"), Place(100, 2, "torch")], [[0, 1, 2], [1, 2]]),
        (curve([50, 100, 150]), [Place(2, 2, "torch"), Place(3, 3, "torch")], [[50, 100, 150], [100, 150]]),
        # The log counts epochs and the run counts batches, and the other way round.
        (curve(range(60)), [Place(50, None, "torch"), Place(3000, None, "torch")], [[], []]),
        (curve([50, 100, 3000]), [Place(50, 50, "torch"), Place(60, 60, "torch")], [[], []]),
        (curve([50, 100, 3000]), [Place(50, None, "torch"), Place(60, None, "torch")], [[], []]),
    ],
)
def test_a_checkpoint_is_matched_only_with_what_may_be_its_own(logged, places, expected):
    assert values_at(logged, places) == expected


@pytest.mark.parametrize(
    ("name", "source", "ours"),
    [
        ("val_sparse_categorical_accuracy", "log.csv", "accuracy"),
        ("Accuracy/val", "events.out.tfevents.1", "accuracy"),
        ("epoch_loss", "validation/events.out.tfevents.1", "loss"),
        ("Accuracy/test", "events.out.tfevents.1", "accuracy"),
        ("val/top1", "events.out.tfevents.1", "accuracy"),
        ("eval/mean_reward", "progress.csv", "reward_mean"),
        ("epoch_loss", "train/events.out.tfevents.1", None),
        ("val_loss_step", "metrics.csv", None),
        ("val_top5_accuracy", "log.csv", None),
        ("rollout/ep_rew_mean", "progress.csv", None),
    ],
)
def test_only_validation_scores_that_mean_the_same_are_witnesses(name, source, ours):
    assert witness.our_name_for(curve([1], name=name, source=source)) == ours


def test_an_accuracy_in_percent_agrees_with_its_share():
    (testimony,) = witness.testimonies("accuracy", [0.9], [Place(90, None, "torch")], [curve([90])])
    assert (testimony.theirs, witness.is_too_far(testimony, None)) == (0.9, False)
