"""Each history is written as its saves in the order of writing: `NAME[=CONTENT][@TIME]`."""

import re

import pytest

from orchestrator.analysis.history import Save, trace
from orchestrator.config.goals import EarlyStopKeys, Goal
from orchestrator.daemon.actions.early_stop import find_plateau


def saves(text, pause=1.0):
    found = []
    for index, word in enumerate(text.split()):
        name, content, time = re.fullmatch(r"([^=@]+)(?:=(\w+))?(?:@(\d+))?", word).groups()
        number = re.search(r"\d+", name)
        modified = float(time) if time else index * pause
        found.append(Save(index, name, number and int(number[0]), False, modified, index, content or str(index)))
    return found


def names(found):
    return " ".join(save.name for save in found)


@pytest.mark.parametrize(
    ("written", "line", "abandoned"),
    [
        ("1 2 3", "1 2 3", ""),
        ("1 2 3 4 5 3", "1 2 3", "3 4 5"),
        ("1 2 3 1 2", "1 2", "1 2 3"),
        ("1 2 3 2 3 4 3", "1 2 3", "2 3 3 4"),
        ("10 20 30 40 50 25 35", "10 20 25 35", "30 40 50"),
        ("100 200 300 400 50 150", "50 150", "100 200 300 400"),
        ("4 5 6 1 2 3 4", "1 2 3 4", "4 5 6"),
        ("w.1-0.9 w.2-0.5 w.1-0.75", "w.1-0.75", "w.1-0.9 w.2-0.5"),
        ("1=a last=a 2=b last=b 3=c last=c 2=d last=d", "last 1 last 2", "2 last 3 last"),
        ("1 last 2 last 3 last 2", "1 last 2", "2 last 3 last"),
    ],
)
def test_a_resume_or_a_restart_abandons_what_it_passes_again(written, line, abandoned):
    history = trace(saves(written))
    assert (names(history.line), names(history.abandoned)) == (line, abandoned)


@pytest.mark.parametrize(
    ("written", "newest"),
    [
        ("5 3 1 4 2", "5"),
        ("1 2 5 6 3 4", "6"),
        ("1 3 5 7 2 4 6", "7"),
        ("1 10 11 12 2 3 4 5 6 7 8 9", "12"),
        ("70@7 13@1 41@4 29@2", "70"),
        ("10 20 30 40 50 25 60", "60"),
        ("1=a 2=b 3=c best-2=b", "3"),
        ("1=a 2=b last=b", "2"),
        ("model-1 ema-1 model-2 ema-2", "ema-2"),
        ("step-1000 epoch-1 step-2000 epoch-2 step-3000", "step-3000"),
    ],
)
def test_copies_aliases_and_a_second_series_are_no_rollback(written, newest):
    history = trace(saves(written))
    assert (history.abandoned, history.line[-1].name) == ([], newest)


def test_the_pace_of_training_shows_a_resume_whose_earlier_files_were_overwritten_unseen():
    assert names(trace(saves("1 2 5 6 7 3 4", pause=600)).abandoned) == "5 6 7"


@pytest.mark.parametrize(
    ("written", "values", "waiting", "length"),
    [
        ("1 2 3", [5, 5.05, None], [], 2),
        ("1 2 3", [5, 4, 6], [], None),
        ("3 1 2", [5, 3, 4], [], None),
        ("1 3 4 2@1", [5, 4, 4], [3], None),
        ("1@1 3@3 4@4 2@2", [5, 4, 4, 4], [], 3),
        ("1 2 3 3", [5, 4, 4, 6], [], None),
        ("1=a last=a 2=b last=b", [5, 5, 4, 4], [], None),
        ("1=a 2=b copy-3=b", [5, 4, 4], [], None),
        ("1 ema-1 2 ema-2", [5, 4, 4, 3], [], None),
        ("1=a 2=b 3=b", [5, None, None], [], 2),
        ("1 2 3 last", [5, 4, 4, 6], [], None),
        ("1 2 3 4 1 2", [9, 1, 1, 1, 2, 3], [], None),
        ("1 2 5 6 3", [1, 2, 0, 0, 3], [], None),
        ("1=a last=a 2=b last=b 3=c last=c", [5, 5, 4, 4, 3, 3], [], 2),
        ("old-1 old-2 new-1 new-2 new-3", [8, 9, 1, 2, 3], [], None),
        ("s-10=a s-20=b e-1=b s-30=c s-40=d e-2=d", [1, 2, 2, 3, 4, 4], [], None),
        ("a a a", [5, 4, 3], [], 2),
        ("a a a", [5, 1, 2], [], None),
    ],
    ids=[
        "within min_delta, and NaN",
        "improves",
        "late arrivals",
        "a gap",
        "a copy that kept its time",
        "the newer write",
        "last",
        "the same weights",
        "two files for each step",
        "weights that stay NaN",
        "last is better",
        "a restart",
        "perhaps a resume",
        "a real plateau beside last",
        "a restart under another name",
        "steps beside epochs",
        "one name",
        "one name, perhaps a restart",
    ],
)
def test_patience(written, values, waiting, length):
    goal, rule = Goal("default", "m", "max", 1), EarlyStopKeys(patience=2, min_delta=0.1)
    found = find_plateau(trace(saves(written)), dict(enumerate(values)), waiting, goal, rule)
    assert (found and found.length) == length


@pytest.mark.parametrize(
    ("before", "pause", "after", "stops"),
    [
        ([0.6, 0.8, 0.85], 7200, [0.3, 0.5, 0.7], False),
        ([0.6, 0.8, 0.85], 7200, [0.3, 0.5, 0.45, 0.7], False),
        ([0.92, 0.96, 0.97], 200, [0.93, 0.95, 0.96], False),
        ([0.6, 0.85, 0.1], 7200, [0.3, 0.5, 0.7], False),
        ([0.6, 0.8, 0.9], 7200, [0.89, 0.4, 0.5, 0.6, 0.7], False),
        # The new line can stop improving in its turn.
        ([0.6, 0.8, 0.85], 7200, [0.3, 0.7, 0.6, 0.6, 0.6], True),
        # A pause alone, or a fall alone, is no restart.
        ([0.6, 0.8, 0.85], 7200, [0.84, 0.83, 0.84], True),
        ([0.9, 0.6, 0.6], 7200, [0.6, 0.6], True),
        ([0.6, 0.8, 0.85], 60, [0.3, 0.5, 0.4], True),
    ],
)
@pytest.mark.parametrize("prefix", ["first", "second"])
def test_a_long_pause_and_a_large_fall_start_a_new_line(before, pause, after, stops, prefix):
    old = [f"first{step}@{step * 60}" for step in range(1, len(before) + 1)]
    new = [f"{prefix}{100 + step}@{len(before) * 60 + pause + step * 60}" for step in range(len(after))]
    history, values = trace(saves(" ".join(old + new))), dict(enumerate(before + after))
    plateau = find_plateau(history, values, (), Goal("default", "accuracy", "max", 1), EarlyStopKeys(patience=3))
    assert bool(plateau) is stops
