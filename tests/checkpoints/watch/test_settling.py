"""When a writer counts as done, on a clock that the test moves."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.checkpoints import formats
from orchestrator.checkpoints.candidate import FILE, Candidate
from orchestrator.checkpoints.formats.base import Metadata
from orchestrator.checkpoints.saved import SavedCheckpoint
from orchestrator.checkpoints.sources.base import FileState
from orchestrator.checkpoints.watch.settling import Settling


@pytest.fixture
def clock():
    return SimpleNamespace(now=100.0)


@pytest.fixture
def settling(clock):
    return Settling(lambda: clock.now, incomplete_timeout=60)


def candidate(name="a", size=1):
    return Candidate(name, FILE, (FileState(name, size, 1, 2, 3),))


def saved(name="a", **metadata):
    return SavedCheckpoint(
        "run", Path("/run"), candidate(name), Metadata(formats.by_name("hdf5"), **metadata), "digest"
    )


def test_an_incomplete_one_is_looked_at_ever_less_often_and_then_fails(settling, clock):
    looks = []
    while not settling.found_incomplete(candidate(), "cut short"):
        clock.now = settling.due_at
        looks.append(round(clock.now - 100, 2))
    assert looks == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 60]
    assert (settling.due_at, settling.is_worth_a_look("a", 1e9)) == (None, False)


def test_a_change_starts_the_wait_anew(settling, clock):
    assert settling.found_incomplete(candidate(), "cut short", age=70)
    assert settling.drop_changed({"a": candidate()}) == []
    assert len(settling.drop_changed({"a": candidate(size=2)})) == 1
    assert not settling.found_incomplete(candidate(size=2), "cut short")


def test_one_that_must_settle_keeps_those_behind_it_waiting(settling):
    for checkpoint in (saved("a"), saved("b", must_settle=True), saved("c")):
        settling.copied(checkpoint, checkpoint.name, stood_since=100, earlier=None)
    assert (settling.release(101.9), settling.due_at, settling.release(102)) == (["a"], 102, ["b", "c"])


def test_a_copy_is_abandoned_if_its_writer_goes_on_but_not_if_it_is_deleted(settling):
    for name in "abc":
        settling.copied(saved(name, must_settle=True), name, stood_since=100, earlier=None)
    assert settling.abandon_half_way({"a": candidate("a"), "b": candidate("b", size=2)}) == ["b"]
    assert settling.release(102) == ["a", "c"]


def test_the_stored_record_has_named_fields_and_the_first_releases_still_opens():
    checkpoint = saved(stored_step=7)
    assert json.loads(checkpoint.to_json())["stored_step"] == 7
    metadata = {"format": "hdf5", "stored_step": 7, "learning_rate": None, "must_settle": False, "lacks_graph": False}
    released = json.dumps(["run", "/run", '["a","file",[["a",1,1,2,3]]]', metadata, "digest"])
    assert SavedCheckpoint.from_json(released) == SavedCheckpoint.from_json(checkpoint.to_json()) == checkpoint
