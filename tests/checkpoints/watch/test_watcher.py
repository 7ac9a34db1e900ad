import os
import shutil
from collections import namedtuple

import psutil
import pytest

from orchestrator.checkpoints import formats
from orchestrator.checkpoints.copies import copying
from orchestrator.checkpoints.copies.fetching import fetch
from orchestrator.checkpoints.copies.pins import ARRIVAL, PinHolder, PinPolicy, Pins, Use
from orchestrator.checkpoints.copies.space import Space
from orchestrator.checkpoints.watch.events import Abandoned, Arrived, Missed, Scanned
from orchestrator.checkpoints.watch.watcher import RunWatcher
from orchestrator.config.loading import parse_job
from orchestrator.core.paths import StateDir
from tests.support import toy

JOB = parse_job({"watch": ".", "kind": "command", "command": ["true"], "include": "*"}, "test")


class Rig:
    def __init__(self, root, budget=None, name="run", pins=None):
        self.run, self.events = root / name, []
        self.run.mkdir()
        self.pins = pins or Pins(StateDir(root, root), budget, Space(root))
        self.watcher = RunWatcher(
            run=name, directory=self.run, pins=self.pins, emit=self.events.append, state_root=root / "state"
        )
        self.watcher.reconsider([JOB], 600)

    def save(self, step, value=0, **more):
        return toy.save(self.run / f"ckpt-{step}.safetensors", value, **more)

    def scan(self, kind=Arrived, meanwhile=lambda: None):
        self.events.clear()
        for _ in self.watcher.scan():
            meanwhile()
        return [event for event in self.events if isinstance(event, kind)]


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def test_one_scan_is_in_step_order_and_nothing_is_read_twice(rig, monkeypatch):
    for step in (10, 9, 100):
        rig.save(step)
    assert [event.checkpoint.candidate.name for event in rig.scan()] == [f"ckpt-{n}.safetensors" for n in (9, 10, 100)]
    monkeypatch.setattr(formats, "examine", lambda *_, **__: pytest.fail("it was read again"))
    assert rig.scan() == []


def test_touching_keeps_the_identity_and_overwriting_changes_it(rig):
    path = rig.save(1)
    (first,) = rig.scan()
    os.utime(path, (1, 1))
    (touched,) = rig.scan()
    rig.save(1, value=5)
    (overwritten,) = rig.scan()
    assert first.checkpoint.key == touched.checkpoint.key != overwritten.checkpoint.key
    assert (rig.pins.files(first.checkpoint.key) / path.name).read_bytes() == toy.content(0)


@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
def test_a_checkpoint_that_goes_mid_copy_is_reported_once(rig, fate):
    path = rig.save(1)
    (missed,) = rig.scan(Missed, path.unlink if fate == "deleted" else lambda: rig.save(1, size=9))
    assert (missed.reason, missed.damaged) == (f"it was {fate} before it could be copied", False)
    assert rig.scan(Missed) == []


def test_a_file_that_grows_between_listing_and_judging_is_no_loss(rig, monkeypatch):
    path, examine = rig.save(1), formats.examine
    path.write_bytes(b"half")
    with monkeypatch.context() as patch:
        patch.setattr(formats, "examine", lambda *args, **options: (rig.save(1), examine(*args, **options))[1])
        assert rig.scan(Missed | Arrived) == []
    assert [type(event) for event in rig.scan(Missed | Arrived)] == [Arrived]


def test_a_rename_into_place_is_no_loss(rig):
    path = rig.save(1)
    assert rig.scan(Missed, lambda: path.rename(path.with_name("ckpt-2.safetensors"))) == []
    assert len(rig.scan()) == 1


def test_a_copy_of_a_half_way_state_is_abandoned(rig):
    rig.scan()
    (rig.run / "model.pt").write_bytes(b"first half")
    assert rig.scan() == []
    (rig.run / "model.pt").write_bytes(b"first half, second half")
    assert [type(event) for event in rig.scan(Abandoned | Arrived)] == [Abandoned]


def test_over_the_budget_it_is_named_now_and_copied_at_its_turn(tmp_path):
    rig = Rig(tmp_path, budget=1500)
    paths = [rig.save(step, size=1000) for step in (1, 2, 3, 4)]
    arrivals = rig.scan()
    assert [arrival.pinned for arrival in arrivals] == [True, False, False, False]
    os.utime(paths[1])
    paths[2].unlink()
    rig.save(4, value=1)
    touched, deleted, overwritten = (fetch(rig.pins, arrival.checkpoint, forced=True) for arrival in arrivals[1:])
    assert touched.new_pin
    assert rig.pins.is_ready(arrivals[1].checkpoint.key)
    assert "deleted" in deleted.gone
    assert "overwritten" in overwritten.gone


def test_a_live_run_pushes_out_a_finished_one(tmp_path):
    finished = Rig(tmp_path, budget=1500)
    os.utime(finished.save(1, size=1000), (1, 1))
    (old,) = finished.scan()
    live = Rig(tmp_path, name="live", pins=finished.pins)
    live.save(1, size=1000)
    (new,) = live.scan()
    assert (old.pinned, live.pins.is_ready(old.checkpoint.key), live.pins.is_ready(new.checkpoint.key)) == (
        True,
        False,
        True,
    )


@pytest.mark.parametrize(("free", "pinned", "fetched"), [(2300, False, False), (3900, False, True), (4900, True, True)])
def test_pinning_leaves_room_for_three_more_saves_and_a_turn_for_one(tmp_path, monkeypatch, free, pinned, fetched):
    rig = Rig(tmp_path, budget=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(10_000, free))
    rig.save(1, size=1000)
    (arrival,) = rig.scan()
    assert arrival.pinned is pinned
    assert bool(fetch(rig.pins, arrival.checkpoint, forced=True).no_room) is not fetched


def test_a_pin_that_a_power_cut_damaged_is_not_used(rig, tmp_path):
    path = rig.save(1, size=10)
    (arrival,) = rig.scan()
    (rig.pins.files(arrival.checkpoint.key) / path.name).write_bytes(bytes(path.stat().st_size))
    (tmp_path / "pins" / ".orch-0123abcd").mkdir()
    after_restart = Pins(StateDir(tmp_path, tmp_path), None, Space(tmp_path))
    assert not (tmp_path / "pins" / ".orch-0123abcd").exists()
    assert fetch(after_restart, arrival.checkpoint, forced=True).new_pin
    assert (after_restart.files(arrival.checkpoint.key) / path.name).read_bytes() == path.read_bytes()


def test_a_snapshot_is_a_copy_that_is_removed(rig):
    path = rig.save(1)
    with copying.snapshot(path, accept_foreign=True) as (checkpoint, _, _):
        assert checkpoint.path.read_bytes() == path.read_bytes()
        assert checkpoint.path.stat().st_ino != path.stat().st_ino
    assert not checkpoint.path.exists()


def test_a_pin_goes_when_its_last_holder_lets_go(rig):
    rig.save(1)
    key = rig.scan()[0].checkpoint.key
    holders = [PinHolder(Use.QUEUED, 1), PinHolder(Use.QUEUED, 2), PinHolder(Use.KEEP, 1)]
    for holder in holders:
        rig.pins.hold(key, holder)
    for holder in (ARRIVAL, *holders):
        assert rig.pins.files(key).exists()
        rig.pins.let_go(key, holder)
    assert not rig.pins.files(key).exists()


@pytest.mark.parametrize(
    ("use", "is_due_soon", "stays"), [(Use.QUEUED, True, True), (Use.QUEUED, False, False), (Use.RUNNING, False, True)]
)
def test_a_pin_past_the_budget_stays_only_for_what_is_about_to_need_it(tmp_path, use, is_due_soon, stays):
    policy = PinPolicy(is_due_soon=lambda _: is_due_soon)
    rig = Rig(tmp_path, pins=Pins(StateDir(tmp_path, tmp_path), 1, Space(tmp_path), policy))
    rig.save(1)
    checkpoint = rig.scan()[0].checkpoint
    rig.pins.hold(checkpoint.key, PinHolder(use, 1))
    rig.pins.let_go(fetch(rig.pins, checkpoint, forced=True).new_pin, ARRIVAL)
    assert rig.pins.has(checkpoint.key) is stays


@pytest.mark.parametrize("budget", [0, None])
def test_stopping_ends_a_copy_and_reads_no_more(tmp_path, budget):
    asked = []
    pins = Pins(
        StateDir(tmp_path, tmp_path), budget, Space(tmp_path), PinPolicy(lambda: asked.append(1) or len(asked) > 1)
    )
    rig = Rig(tmp_path, pins=pins)
    rig.save(1, size=50_000_000)
    before = psutil.Process().io_counters().read_chars
    assert rig.scan((Arrived, Missed)) == []
    assert psutil.Process().io_counters().read_chars - before < 5_000_000


def test_a_long_backlog_begins_to_arrive_before_all_of_it_is_examined(rig, monkeypatch):
    for step in reversed(range(450)):
        rig.save(step)
    examine, arrived_before = formats.examine, []
    monkeypatch.setattr(formats, "examine", lambda *a, **k: arrived_before.append(len(rig.events)) or examine(*a, **k))
    assert [event.checkpoint.name for event in rig.scan()] == [f"ckpt-{step}.safetensors" for step in range(450)]
    assert arrived_before[-1] > 400


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["step-100/.metadata", "step-100/__0_0.distcp"], "torch.distributed.checkpoint"),
        (["global_step100/mp_rank_00_model_states.pt", "latest"], "DeepSpeed"),
        (
            ["checkpoint-100/trainer_state.json", "checkpoint-100/global_step100/mp_rank_00_model_states.pt"],
            "DeepSpeed",
        ),
        (["iter_0000100/mp_rank_00/model_optim_rng.pt"], "Megatron"),
        (["epoch_100/layer0.dat"], "a format that we do not read"),
    ],
)
def test_folders_that_we_cannot_read_are_named(rig, files, words):
    for name in files:
        (rig.run / name).parent.mkdir(parents=True, exist_ok=True)
        (rig.run / name).write_text('{"global_step": 100}')
    rig.watcher.reconsider([parse_job({"watch": ".", "data": "a.npz", "metrics": "loss"}, "test")], 600)
    (scanned,) = rig.scan(Scanned)
    (note,) = scanned.notes
    assert words in note
    assert "100" in note


def test_a_file_that_was_first_seen_in_no_known_format_loses_its_note(rig):
    rig.watcher.reconsider([parse_job({"watch": ".", "data": "a.npz", "metrics": "loss"}, "test")], 600)
    (rig.run / "final.bin").write_bytes(b"no format that anyone knows")
    assert rig.scan(Scanned)[0].notes
    toy.save(rig.run / "final.bin", 1)
    assert rig.scan(Scanned)[0].notes == ()


def test_a_pipe_under_the_name_of_a_file_of_settings_blocks_nothing(rig):
    os.mkfifo(rig.run / "params.json")
    rig.save(1)
    assert len(rig.scan()) == 1
