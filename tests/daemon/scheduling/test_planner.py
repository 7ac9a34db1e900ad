"""The planner by itself: it has no clock, files or database."""

from collections import Counter
from itertools import product
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from orchestrator.checkpoints.copies.pins import Use
from orchestrator.config.loading import parse_job
from orchestrator.config.versions import Version
from orchestrator.daemon.scheduling.planner import Fetch, Planner, Start
from orchestrator.daemon.scheduling.policy import Skip
from orchestrator.daemon.scheduling.retries import Fate, judge_failure
from orchestrator.daemon.scheduling.state import Pending, Track
from orchestrator.protocol.messages import Failure, Fault, Result
from orchestrator.store.write.queue import Order


class Holds:
    def __init__(self):
        self.counts = Counter()

    def hold(self, key, holder):
        self.counts[key, holder] += 1

    def let_go(self, key, holder):
        assert self.counts[key, holder] > 0
        self.counts[key, holder] -= 1

    @property
    def uses(self):
        return {(key, holder.use) for key, holder in +self.counts}


def job(**keys):
    return parse_job({"watch": "run", "kind": "command", "command": ["true"], "interval": 0} | keys, "test")


def pending(step, track_id=1, seen_at=0):
    checkpoint = SimpleNamespace(name=f"c{step}", directory=Path("run"))
    return Pending(step, track_id, checkpoint.name, checkpoint, Order(1, step, 0, step), step, seen_at=seen_at)


def plan(*steps, **keys):
    planner = Planner(holds := Holds(), lambda *_: ())
    planner.configure({"a": job(**keys)}, {"a": Version("1", ())})
    planner.add_track(Track(1, "a", "run"))
    for step in steps:
        planner.enqueue(pending(step))
    return planner, holds


def next_step(planner, now=0, capacity=1):
    return planner.next_step(now, capacity, lambda _: True)


def start_next(planner, now=0):
    planner.start(started := next_step(planner, now).pending)
    return started


def fail(planner, started, fault, now=0, **more):
    failure = Failure(fault, "why", **more)
    planner.finish(started, None, 0)
    verdict = judge_failure(failure, started, planner.jobs["a"])
    planner.apply_verdict(started, failure, verdict, now)
    planner.let_go(started)
    return verdict.fate


def test_a_checkpoint_is_held_from_the_queue_until_it_is_let_go():
    planner, holds = plan(2, 1)
    started = start_next(planner)
    assert holds.uses == {("c2", Use.RUNNING), ("c1", Use.QUEUED)}
    assert next_step(planner) is None
    planner.finish(started, Result(), 0)
    assert ("c2", Use.RUNNING) in holds.uses
    planner.let_go(started)
    assert holds.uses == {("c1", Use.QUEUED)}


def test_a_checkpoint_waits_for_its_tick():
    planner, _ = plan(interval=10)
    planner.enqueue(pending(1, seen_at=5))
    planner.release("a", 4)
    assert next_step(planner) is None
    planner.release("a", 6)
    assert isinstance(next_step(planner), Start)


def test_one_without_a_pin_is_fetched_once_and_stands_aside_for_want_of_room():
    planner, _ = plan(1)
    step = planner.next_step(0, 1, lambda _: False)
    assert isinstance(step, Fetch)
    planner.stage(step.pending)
    assert planner.next_step(0, 1, lambda _: False) is None
    assert planner.fetch_ended("c1", "no room", now=0) == [step.pending]
    assert not planner.has_work()
    assert (next_step(planner, now=1), next_step(planner, now=3)) == (None, Start(step.pending))


def test_the_latest_is_chosen_only_once_the_scan_has_ended():
    planner, _ = plan(1, 2, 3, select="latest")
    planner.scan_began("run")
    assert next_step(planner) is None
    planner.scan_ended("run")
    assert [each.step for each in next_step(planner).pendings] == [1, 2]


def test_every_counts_from_the_newest_score():
    planner, _ = plan(10, 12, every=5)
    planner.finish(start_next(planner), Result(), 0)
    assert isinstance(next_step(planner), Skip)


def test_a_slow_job_gets_its_share_in_time():
    planner, _ = plan(1, 2)
    planner.configure({"a": job(), "b": job()}, dict.fromkeys("ab", Version("1", ())))
    planner.add_track(Track(2, "b", "run"))
    for step in (3, 4, 5):
        planner.enqueue(pending(step, track_id=2))
    order = []
    while planner.is_busy:
        order.append((started := start_next(planner)).step)
        planner.finish(started, Result(), 10 if started.track_id == 1 else 0)
    assert order == [2, 5, 3, 4, 1]


def test_crashes_are_tried_again_ever_later_and_then_fail():
    planner, holds = plan(1, retries=2)
    assert fail(planner, start_next(planner), Fault.CRASH) is Fate.RETRY
    assert next_step(planner, now=0.9) is None
    assert fail(planner, start_next(planner, now=1), Fault.CRASH, now=1) is Fate.RETRY
    assert next_step(planner, now=2.9) is None
    assert fail(planner, last := start_next(planner, now=3), Fault.CRASH) is Fate.FAIL
    assert (last.attempts, holds.uses) == (3, set())


@pytest.mark.parametrize(
    "remedy", [lambda p: p.try_now("a"), lambda p: p.configure({"a": job(seed=1)}, {"a": Version("2", ())})]
)
def test_a_job_that_cannot_load_is_held_with_its_backlog(remedy):
    planner, holds = plan(1)
    assert fail(planner, started := start_next(planner), Fault.JOB, in_setup=True) is Fate.HOLD
    assert (planner.jobs["a"].held, started.attempts, holds.uses) == ("why", 0, {("c1", Use.QUEUED)})
    assert next_step(planner) is None
    remedy(planner)
    assert next_step(planner) == Start(started)


def test_the_checkpoint_is_blamed_once_others_have_been_scored():
    planner, _ = plan(1, 2)
    assert fail(planner, start_next(planner), Fault.JOB) is Fate.REQUEUE
    planner.finish(start_next(planner), Result(), 0)
    assert fail(planner, start_next(planner, now=1), Fault.JOB) is Fate.FAIL


def test_a_rebuild_keeps_the_history_of_what_is_still_queued():
    planner, holds = plan(1, 2)
    fail(planner, start_next(planner), Fault.CRASH)
    with planner.rebuilding(keep_enrolment=True) as was_queued:
        planner.add_track(Track(1, "a", "run"))
        planner.enqueue(pending(2))
    assert was_queued == {1, 2}
    assert ([each.crashes for each in planner.queued()], holds.uses) == ([1], {("c2", Use.QUEUED)})


def test_a_job_that_repeats_holds_only_its_newest():
    planner, holds = plan(1, 2, repeat=True, interval=1)
    planner.release("a", 0)
    planner.enrol(planner.tracks[1])
    for _ in range(2):
        assert planner.tracks_to_repeat("a") == []
        planner.finish(started := start_next(planner), Result(), 0)
        planner.let_go(started)
    assert (planner.tracks_to_repeat("a"), holds.uses) == ([planner.tracks[1]], {("c2", Use.REPEAT)})
    planner.stop_repeating()
    assert holds.uses == set()


@pytest.mark.parametrize(("seconds", "in_a_row"), [(1, 20), (100, 3)])
def test_a_job_that_was_loaded_again_has_a_long_turn_that_ends(seconds, in_a_row):
    planner = Planner(Holds(), lambda *_: ())
    planner.configure({"a": job(), "b": job()}, dict.fromkeys("ab", Version("1", ())))
    for track_id, name in enumerate("ab", start=1):
        planner.add_track(Track(track_id, name, "run"))
        for step in range(30):
            planner.enqueue(pending(100 * track_id + step, track_id))
    planner.give_long_turn(started := start_next(planner))
    count = 0
    while started.track_id == 1:
        planner.finish(started, Result(), seconds)
        started, count = start_next(planner), count + 1
    assert count == in_a_row


def score_next(planner, curve, metric="accuracy"):
    """Skips what is to be skipped, and then scores one. Returns its step, or None if none is left."""
    while isinstance(step := next_step(planner), Skip):
        for skipped in step.pendings:
            planner.remove(skipped)
    if step is None:
        return None
    planner.start(step.pending)
    planner.finish(step.pending, Result({("default", metric): curve(step.pending.step)}), 0)
    return step.pending.step


def order_of(planner, curve, metric="accuracy"):
    return list(iter(lambda: score_next(planner, curve, metric), None))


def test_a_backlog_goes_newest_first_and_then_between_the_widest_gap_and_the_best():
    order = order_of(plan(*range(1, 65))[0], lambda step: -abs(step - 21))
    assert order[:4] == [64, 32, 16, 48]
    assert 21 in order[:16]
    assert sorted(order) == list(range(1, 65))


def test_without_a_ranking_the_curve_is_filled_in_evenly():
    order = order_of(plan(*range(1, 65))[0], float, metric="no known direction")
    assert sorted(order[:8]) == list(range(8, 65, 8))


def test_each_runs_newest_comes_first_and_the_leader_gets_more_turns():
    planner, _ = plan()
    for run in (2, 3, 4):
        planner.add_track(Track(run, "a", f"run{run}"))
    for run, step in product((1, 2, 3, 4), range(1, 51)):
        planner.enqueue(pending(100 * run + step, run))
    order = order_of(planner, lambda step: (step // 100 == 3) - abs(step % 100 - 20) / 100)
    assert order[:4] == [150, 250, 350, 450]
    turns = Counter(step // 100 for step in order[:20])
    assert turns[3] >= 2 * max(turns[1], turns[2], turns[4]) > 2


def test_beside_a_fast_trainer_every_second_score_is_the_newest_and_the_oldest_still_get_theirs():
    planner, _ = plan()
    order = []
    for turn in range(100):
        for step in range(10 * turn + 1, 10 * turn + 11):
            planner.enqueue(pending(step))
        order.append(score_next(planner, float))
    assert order[::2] == list(range(10, 1000, 20))
    assert {1, 2, 3, 4} <= set(order)


def test_early_stop_gets_the_oldest_at_every_second_turn():
    planner, _ = plan(*range(1, 101), best={"metric": "accuracy"}, early_stop={"patience": 3})
    order = order_of(planner, lambda step: -abs(step - 70))
    assert (order[0], order[1:20:2]) == (100, list(range(1, 11)))


def test_a_backlog_waits_a_moment_for_the_rest_of_its_scan():
    planner, _ = plan(1, 2)
    planner.scan_began("run")
    planner.scan_brought_one("run", began_at=0, scan_size=5)
    assert (next_step(planner, now=1), next_step(planner, now=6).pending.step) == (None, 2)
    planner.scan_ended("run")
    assert next_step(planner, now=1).pending.step == 2


@pytest.mark.parametrize("seed", range(30))
def test_every_and_max_evaluations_pick_what_they_would_in_step_order(seed):
    random = Random(seed)
    steps = sorted(random.sample(range(1, 200), 60))
    every, most = random.choice([1, 4, 15]), random.choice([5, 100])
    expected = steps[:1]
    for step in steps:
        if step - expected[-1] >= every and len(expected) < most:
            expected.append(step)
    planner, _ = plan(every=every, max_evaluations=most)
    order = []
    for step in steps:
        planner.enqueue(pending(step))
        if random.random() < 0.1:
            order.append(score_next(planner, lambda _: random.random()))
    order += order_of(planner, lambda _: random.random())
    assert (sorted(filter(None, order)), planner.queued()) == (expected, [])
