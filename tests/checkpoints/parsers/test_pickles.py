import argparse
import collections
import datetime
import enum
import functools
import os
import pathlib
import pickle
import subprocess

import numpy as np
import pytest

from orchestrator.checkpoints.parsers.pickles import StandIns, as_numbers, read_inert


class Mode(enum.Enum):
    FAST = 1


class Calling:
    class Nested:
        pass

    def __init__(self, *call):
        self._call = call

    def __reduce__(self):
        return self._call


def calls_of(value, protocol):
    stand_ins = StandIns()
    read_inert(pickle.dumps(value, protocol), stand_ins=stand_ins)
    return stand_ins.calls


protocols = pytest.mark.parametrize("protocol", range(2, 6))


@protocols
def test_ordinary_values_need_no_trust(protocol):
    values = [argparse.Namespace(a=pathlib.Path("x")), datetime.datetime.now(), {1}, Mode.FAST, range(3), b"\xff"]
    values += [collections.defaultdict(list, a=[1]), collections.deque([1]), functools.partial(max, 1), os.system]
    values += [np.random.default_rng(0), np.random.get_state(), np.float32(1), np.arange(3), Calling.Nested()]
    assert calls_of(values, protocol) == []


@protocols
def test_calls_are_listed_and_never_made(tmp_path, protocol):
    path = tmp_path / "sprung"
    for call in (
        (os.system, (f"touch {path}",)),
        (subprocess.Popen, (["touch", str(path)],)),
        (exec, (f"open({str(path)!r}, 'w')",)),
        (open, (str(path), "w")),
        (pathlib.Path.touch, (path,)),
        (np.save, (str(path), 1)),
    ):
        assert calls_of(Calling(*call), protocol), call
    assert list(tmp_path.iterdir()) == []


@protocols
def test_numbers_are_rebuilt_from_their_bytes(protocol):
    for value in (np.arange(6.0).reshape(2, 3).T, np.arange(200, 203, dtype=">i4"), np.array([True]), np.int64(250)):
        np.testing.assert_array_equal(as_numbers(read_inert(pickle.dumps(value, protocol))), value, strict=False)
    assert not isinstance(as_numbers(read_inert(pickle.dumps(np.array([None]), protocol))), np.ndarray)
