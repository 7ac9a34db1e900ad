import json
import os
import shutil

import keras
import numpy as np
import pytest

from tests.support import toy
from tests.support.project import wait_for

pytestmark = pytest.mark.slow
STOPPER = 'best = { metric = "score", mode = "max" }\nearly_stop = { patience = 2 }'


def test_a_resumed_run_is_followed_and_what_it_abandoned_stays(project):
    project.toy_config(STOPPER)
    project.start()
    for step, value in enumerate([5, 6, 9, 2, 1], start=1):
        project.save(step, value)
    signal = project.state / "signals/run/toy.json"
    wait_for(signal.exists)
    project.save(3, 7, until="go")
    wait_for(lambda: not signal.exists())
    project.write("go", "")
    project.await_count(6)
    project.run("stop")
    assert not signal.exists()
    assert project.rows("SELECT step, value FROM latest") == [(3, 7)]
    assert project.column("SELECT value FROM results JOIN abandoned USING (evaluation_id) ORDER BY step") == [9, 2, 1]
    assert project.column("SELECT value FROM best ORDER BY rank") == [9, 7, 6]
    assert json.loads(project.run("compare", "run@3", "run@1", "--json").stdout)["metrics"][0]["a"] == 7
    assert "9" not in project.run("plot", "score").stdout


def test_files_that_are_copied_in_out_of_order_abandon_nothing(project):
    project.toy_config(STOPPER)
    project.start()
    for count, step in enumerate([4, 1, 3, 2], start=1):
        project.save(step)
        project.await_count(count)
    project.run("stop")
    assert (project.column("SELECT step FROM latest"), project.rows("SELECT * FROM abandoned")) == ([4], [])
    assert not (project.state / "signals").exists()


@pytest.mark.parametrize("how", ["copy", "link", "other bytes"])
def test_a_last_file_takes_no_place_and_no_patience(project, how):
    project.toy_config(STOPPER)
    last = project.root / "run/last.safetensors"
    for step in range(1, 4):
        path = project.save(step)
        last.unlink(missing_ok=True)
        {"copy": shutil.copy, "link": os.symlink}.get(how, lambda *_, step=step: toy.save(last, step, size=9))(
            path, last
        )
        project.once()
    assert project.column("SELECT count(*) FROM results") == [6]
    assert project.rows("SELECT step, value FROM best ORDER BY rank") == [(3, 3), (2, 2), (1, 1)]
    assert project.column("SELECT step FROM latest") == [3]
    assert (len(list((project.state / "kept").iterdir())), (project.state / "signals").exists()) == (3, False)


def test_the_same_weights_take_one_place_in_any_format_and_equal_scores_do_not_merge(project):
    project.write(
        "net.py", "import keras\ndef build(): return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])"
    )
    np.savez(project.root / "valid.npz", x=np.eye(2), y=[0, 1])
    (run := project.root / "run").mkdir()
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    for scale, names in ((1, ["1.keras", "2.keras", "best.keras", "last.weights.h5"]), (2, ["3.keras", "final.h5"])):
        model.set_weights([scale * np.eye(2), np.zeros(2)])
        for name in names:
            (model.save_weights if "weights" in name else model.save)(run / name)
    project.config(
        '[jobs.j]\nwatch = "run"\nmodel = "net.py:build"\ndata = "valid.npz"\nmetrics = ["accuracy"]\n'
        'best = { metric = "accuracy" }\nearly_stop = { patience = 2 }'
    )
    project.once()
    assert project.column("SELECT value FROM results") == [1] * 6
    assert sorted(project.column("SELECT checkpoint FROM best")) == ["1.keras", "3.keras"]
    assert not (project.state / "signals").exists()


@pytest.mark.parametrize(
    ("before", "steps"), [([1, 2, 9, 0, -1], [1, 2]), ([1, 2, 9], [10, 20, 30])], ids=["the same bytes", "higher steps"]
)
def test_a_new_start_in_an_emptied_folder_is_not_judged_by_the_old_run(project, before, steps):
    project.toy_config(STOPPER)
    for step, value in enumerate(before, start=1):
        project.save(step, value)
    project.once()
    assert (signal := project.state / "signals/run/toy.json").exists() is (len(before) > 3)
    shutil.rmtree(project.root / "run")
    for step in steps:
        project.save(step, step if step < 10 else step / 100)
    project.once()
    assert (signal.exists(), project.column("SELECT step FROM latest")) == (False, [steps[-1]])
