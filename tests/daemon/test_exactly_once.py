"""The daemon's real coordinator, store, watcher and pins, driven by hand through any order of events."""

import json
import os
import shutil
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from orchestrator.checkpoints.copies.fetching import fetch
from orchestrator.checkpoints.copies.pins import PinPolicy, Pins
from orchestrator.checkpoints.copies.space import Space
from orchestrator.checkpoints.watch.events import Arrived
from orchestrator.checkpoints.watch.watcher import RunWatcher
from orchestrator.config.loading import load_config
from orchestrator.config.parts import Parts
from orchestrator.config.versions import Version
from orchestrator.daemon.coordinator import Coordinator, Services
from orchestrator.daemon.scheduling import turns
from orchestrator.daemon.scheduling.state import Aim
from orchestrator.daemon.scheduling.ticks import Tick
from orchestrator.protocol.messages import Failure, Fault, Report, Result
from orchestrator.statedir.recovery import recover
from orchestrator.store.connection.writer import Database
from orchestrator.store.read.backlog import backlog_of
from orchestrator.store.write import checkpoints
from tests.support import toy

pytestmark = pytest.mark.slow
JOBS = ("plain", "picky")
# The first two share their scores, and the third has other code.
VERSIONS = {
    name: Version(name, (), Parts(code, {"default": "data"}, {metric: metric for metric in metrics}, [], False))
    for name, code, metrics in (
        ("first", "a", ["score"]),
        ("wider", "a", ["score", "twice"]),
        ("other", "b", ["score"]),
    )
}


class Disk(Space):
    left = 10**12

    def _usage(self):
        return 10**12, self.left


def value_in(path):
    return json.loads(Path(path).read_bytes()[8:])["__metadata__"]["value"]


class Machine(RuleBasedStateMachine):
    """Its trainer improves at every save. After a resume or a restart it does so from where it went back to."""

    @initialize(
        budget=st.sampled_from([0, 200, 10**6]),
        policy=st.sampled_from(['select = "latest"', "every = 2", "max_evaluations = 2"]),
    )
    def set_up(self, budget, policy):
        self.root = Path(tempfile.mkdtemp())
        (self.root / "run").mkdir()
        goal = 'best = { metric = "score", mode = "max", keep = 2 }\nearly_stop = { patience = 1 }'
        plain = toy.table("plain", keys=f"interval = 1\nretries = 1\n{goal}")
        (self.root / "o.toml").write_text(
            f"[orchestrator]\npin_budget = {budget}\n{plain}{toy.table('picky', keys=policy)}"
        )
        self.config = load_config(self.root / "o.toml")
        self.now, self.version, self.space = 0.0, "first", Disk(self.root)
        self.line, self.writes, self.written_at = [0], 0, time.time() - 500
        self.seen, self.scored, self.best = set(), {}, {}
        self.boot()

    def boot(self):
        self.db = Database(self.config.state.database, print)
        recover(self.db, self.config, print)
        self.space._reserved.clear()
        policy = PinPolicy(
            is_due_soon=lambda key: self.daemon.planner.is_due_soon(key),
            runnable_jobs=lambda run: self.daemon.planner.runnable_jobs(run),
        )
        self.pins = Pins(self.config.state, self.config.settings.pin_budget, self.space, policy)
        self.fetches, self.requests, self.inbox = [], [], []
        around = Services(
            clock=lambda: self.now,
            post=self.inbox.append,
            say=lambda _: None,
            fetch=lambda *wish: self.fetches.append(wish),
            submit=self.requests.append,
            cancel=lambda _: None,
            capacity=lambda: 2,
            call_hook=print,
            actions=[],
        )
        known = {checkpoint.name: checkpoint.candidate for checkpoint in checkpoints.present(self.db)}
        self.daemon = Coordinator(self.config, self.db, self.pins, around)
        self.configure()
        self.watcher = RunWatcher(
            run="run",
            directory=self.root / "run",
            pins=self.pins,
            emit=self.inbox.append,
            state_root=self.config.state.root,
            known=known,
            clock=self.next_moment,
        )
        self.watcher.reconsider(list(self.config.jobs.values()), 600)

    def next_moment(self):
        self.now += 0.001
        return self.now

    def configure(self):
        self.daemon.configure(self.config, dict.fromkeys(JOBS, VERSIONS[self.version]))

    def write(self, name, step, **more):
        path = toy.save(self.root / f"run/{name}.safetensors", self.line[step], **more)
        self.written_at += 0.1
        os.utime(path, (self.written_at,) * 2)

    @rule(gain=st.integers(1, 9), last=st.sampled_from([None, {}, {"bytes": "other"}]), then=st.integers(0, 2))
    def train(self, gain, last, then):
        self.writes += 1
        self.line.append(self.line[-1] + gain + self.writes / 1000)
        self.write(f"ckpt-{len(self.line) - 1}", -1)
        if last is not None:
            self.write("last", -1, **last)
        if then:
            self.scan()
        if then > 1:
            self.catch_up(2)

    @rule(steps=st.integers(1, 9))
    def resume_or_restart(self, steps):
        del self.line[max(1, len(self.line) - steps) :]

    @precondition(lambda self: len(self.line) > 1)
    @rule(choice=st.integers(0, 9))
    def alias(self, choice):
        step = 1 + choice % (len(self.line) - 1)
        self.write("best", step)

    @rule(choice=st.integers(0, 9))
    def delete(self, choice):
        if paths := sorted((self.root / "run").iterdir()):
            paths[choice % len(paths)].unlink()

    @rule(then_crash=st.booleans())
    def scan(self, then_crash=False):
        list(self.watcher.scan())
        # What was pinned must survive a daemon that never heard of it.
        arrivals = [event for event in self.inbox if isinstance(event, Arrived) and (event.pinned or not then_crash)]
        self.seen |= {(a.checkpoint.candidate.name, a.checkpoint.digest) for a in arrivals}
        if then_crash:
            self.crash()
        for event in self.inbox:
            self.daemon.handle(event)
        self.inbox.clear()

    @rule()
    def tick_and_dispatch(self):
        self.now += 100
        self.daemon.handle(Tick("plain"))
        self.daemon.beat()
        self.daemon.dispatch()

    @rule(left=st.sampled_from([0, 10**12, 10**12]))
    def run_short_or_get_room(self, left):
        self.space.left = left
        self.daemon.beat()

    @precondition(lambda self: self.fetches)
    @rule()
    def copy(self):
        found, forced = self.fetches.pop(0)
        self.daemon.handle(fetch(self.pins, found, forced=forced))

    @precondition(lambda self: self.requests)
    @rule(fault=st.sampled_from([None, None, *Fault]))
    def finish(self, fault=None):
        request = self.requests.pop(0)
        value = value_in(request.checkpoint.path)
        scores = {("default", name): value * (1 + (name == "twice")) for name in request.version.parts.metrics}
        self.daemon.handle(
            Report(request.evaluation_id, "host", outcome=Failure(fault, "planted") if fault else Result(scores))
        )
        self.an_improving_run_is_not_told_to_stop()

    @rule(action=st.sampled_from(["retry", "cancel"]), job=st.sampled_from(JOBS))
    def control(self, action, job):
        answer = self.daemon.obey(action, job)
        assert answer.succeeded or "nothing to retry" in answer.text

    @rule(version=st.sampled_from(list(VERSIONS)))
    def edit_the_job(self, version):
        self.version = version
        self.configure()

    @rule()
    def crash(self):
        self.db.close()
        self.boot()

    def catch_up(self, rounds):
        for _ in range(rounds):
            self.tick_and_dispatch()
            while self.fetches:
                self.copy()
            while self.requests:
                self.finish()

    @invariant()
    def an_improving_run_is_not_told_to_stop(self):
        signal = self.config.state.signal("run", "plain")
        rows = "SELECT checkpoint, value FROM results WHERE job = 'plain' AND metric = 'score'"
        assert not signal.exists(), (signal.read_text(), list(map(tuple, self.db.rows(rows))))

    @invariant()
    def scores_are_right_single_and_lasting(self):
        rows = self.db.rows(
            """SELECT a.job, a.job_version, a.checkpoint, c.digest, a.metric, a.value, a.evaluation_id
            FROM all_results a JOIN _evaluations e ON e.id = a.evaluation_id
            JOIN _checkpoints c ON c.id = e.checkpoint_id"""
        )
        scored = {tuple(row)[:5]: tuple(row)[5:] for row in rows}
        assert len(scored) == len(rows)
        assert scored.items() >= self.scored.items()
        self.scored = scored
        code = VERSIONS[self.version].parts.shared
        still_true = {id_ for (_, version, *_), (_, id_) in scored.items() if VERSIONS[version].parts.shared == code}
        assert set(self.db.column("SELECT evaluation_id FROM results WHERE metric = 'score'")) == still_true

    @invariant()
    def the_best_copy_is_never_lost(self):
        for row in self.db.rows("SELECT path, value FROM best"):
            assert value_in(row["path"]) == row["value"]
        top = self.db.value("SELECT max(value) FROM results WHERE job = 'plain' AND metric = 'score'")
        assert self.db.value("SELECT value FROM best WHERE rank = 1") == top

    def teardown(self):
        if not hasattr(self, "db"):
            return
        try:
            self.run_short_or_get_room(10**12)
            self.scan()
            self.catch_up(60)
            self.check_the_end()
        finally:
            self.db.close()
            shutil.rmtree(self.root)

    def check_the_end(self):
        self.scores_are_right_single_and_lasting()
        self.the_best_copy_is_never_lost()
        rows = self.db.rows(
            """SELECT t.job, c.name, c.digest, e.state, e.reason FROM _evaluations e JOIN _tracks t ON t.id = e.track_id
            JOIN _checkpoints c ON c.id = e.checkpoint_id"""
        )
        assert {tuple(row)[:3] for row in rows} >= {(job, *identity) for job in JOBS for identity in self.seen}
        assert all(
            row["state"] == "done" or (row["state"] not in ("queued", "running") and row["reason"]) for row in rows
        )
        current = {tuple(row) for row in self.db.rows("SELECT job, checkpoint FROM evaluations")}
        assert current >= {(job, path.name) for job in JOBS for path in (self.root / "run").iterdir()}
        assert list(self.config.state.pins.iterdir()) == []
        counted = self.db.rows("SELECT sum(done), sum(done + failed + skipped + cancelled) FROM _tracks")[0]
        assert tuple(counted) == (len({id_ for _, id_ in self.scored.values()}), len(rows))


TestExactlyOnce = Machine.TestCase
TestExactlyOnce.settings = settings(
    max_examples=int(os.environ.get("HISTORIES", 60)),
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@contextmanager
def driven(budget=10**6, policy=""):
    """A machine for a trainer that need not improve."""
    machine = Machine()
    machine.set_up(budget, policy)
    machine.an_improving_run_is_not_told_to_stop = lambda: None
    try:
        yield machine
    finally:
        machine.db.close()
        shutil.rmtree(machine.root)


def save(machine, value):
    machine.line.append(value)
    machine.write(f"ckpt-{len(machine.line) - 1}", -1)


def end_of_history(seed):
    """Plays a seeded history in which scores rise and fall, and returns all that a user could see at its end."""
    random = Random(seed)
    with driven(policy=random.choice(["every = 3", "max_evaluations = 4", ""])) as machine:
        has_resumed = False
        for deed in random.choices(["train", "work", "resume", "kill", "edit"], [6, 4, 1, 1, 1], k=16):
            if deed == "train":
                for _ in range(random.randint(1, 5)):
                    save(machine, random.randint(0, 6) + len(machine.line) // 3)
                    if random.random() < 0.2:
                        machine.write("last", -1)
            elif deed == "work":
                machine.catch_up(1)
            elif deed == "resume":
                machine.resume_or_restart(random.randint(1, 4))
                has_resumed = True
            elif deed == "kill":
                machine.crash()
            else:
                # Which overwritten checkpoints a new version can still get depends on the order, as it must.
                if has_resumed or (machine.root / "run/last.safetensors").exists():
                    catch_up_wholly(machine)
                machine.edit_the_job(random.choice(list(VERSIONS)))
            machine.scan()
            while machine.fetches:
                machine.copy()
        catch_up_wholly(machine)
        signal = machine.config.state.signal("run", "plain")
        queries = (
            "SELECT job, checkpoint, step, metric, value FROM results",
            "SELECT job, checkpoint, state FROM evaluations",
            "SELECT job, checkpoint, value FROM latest",
            "SELECT job, rank, step, value FROM best",
        )
        seen = [Counter(map(tuple, machine.db.rows(query))) for query in queries]
        order = machine.db.column("SELECT step FROM evaluations WHERE job = 'plain' ORDER BY started_at")
        return (seen, signal.exists() and json.loads(signal.read_text())["reason"]), order


def catch_up_wholly(machine):
    while machine.daemon.planner.is_busy or machine.fetches:
        machine.catch_up(1)


def oldest_first(job, tracks):
    return ((Aim.OLDEST, track) for track in tracks)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", 15))))
def test_the_end_is_the_same_as_when_scoring_in_step_order(seed, monkeypatch):
    ours, our_order = end_of_history(seed)
    monkeypatch.setattr(turns, "turns_on_offer", oldest_first)
    theirs, their_order = end_of_history(seed)
    assert ours == theirs
    assert our_order != their_order


@pytest.mark.parametrize(("last_value", "is_stopped"), [(0, True), (99, False)])
def test_early_stop_takes_at_most_twice_the_evaluations_and_spares_a_run_that_has_recovered(last_value, is_stopped):
    with driven(policy="max_evaluations = 1") as machine:
        for value in (1, 2, 3, 4, 5, *range(-40, 0), last_value):
            save(machine, value)
        machine.scan()
        # In step order, the sixth score would use up the patience of 1.
        while machine.db.value("SELECT count(*) FROM results WHERE job = 'plain'") < 12:
            machine.tick_and_dispatch()
            machine.finish()
        signal = machine.config.state.signal("run", "plain")
        assert signal.exists() == is_stopped
        assert not is_stopped or "since step 5" in signal.read_text()


def test_a_skip_that_comes_before_a_result_is_stored_gives_no_signal():
    rules = 'every = 2\nbest = { metric = "score", mode = "max" }\nearly_stop = { patience = 2 }'
    with driven(policy=rules) as machine:
        for value in (8, 0, 7, 0, 9, 0, 7.5):
            save(machine, value + len(machine.line) / 1000)
        machine.scan()
        signals = []
        machine.daemon._journal.say = lambda line: line.startswith("early stop  picky") and signals.append(line)
        catch_up_wholly(machine)
        assert machine.db.column("SELECT step FROM results WHERE job = 'picky' ORDER BY 1") == [1, 3, 5, 7]
        assert signals == []


@pytest.mark.parametrize("kept_by_trainer", [1, 4])
def test_without_room_for_all_pins_the_survivors_cover_the_run_and_the_lost_are_recorded_at_once(kept_by_trainer):
    with driven(budget=8 * len(toy.content(1000)), policy="") as machine:
        for step in range(1, 121):
            save(machine, 1000 + step)
            (machine.root / f"run/ckpt-{step - kept_by_trainer}.safetensors").unlink(missing_ok=True)
            machine.scan()
            while machine.fetches:
                machine.copy()
        waiting = machine.db.column("SELECT step FROM evaluations WHERE job = 'plain' AND state = 'queued' ORDER BY 1")
        assert 8 <= len(waiting) <= 8 + kept_by_trainer
        assert max(later - earlier for earlier, later in pairwise([0, *waiting])) <= 2 * 120 / 8
        assert backlog_of(machine.db, "plain") == (len(waiting), 120 - len(waiting))
        catch_up_wholly(machine)
        assert machine.db.column("SELECT step FROM results WHERE job = 'plain' ORDER BY 1") == waiting
