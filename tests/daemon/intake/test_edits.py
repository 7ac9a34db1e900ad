"""What an edit keeps. The model is y = w * x on x = 1, so each score is arithmetic."""

import json

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import toy
from tests.support.project import wait_for

pytestmark = pytest.mark.slow
HOOK = json.dumps(["sh", "-c", "cat >> events"])
DATA = """
import numpy as np

def load():
    y = np.load("labels.npy")
    order = np.random.default_rng().permutation(len(y))
    return np.ones((len(y), 1)), y[order]

def drawn():
    return np.ones((4, 1)), np.random.default_rng().random(4)
"""


def save(project, step, weight):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.array([[weight]])])
    (project.root / "run").mkdir(exist_ok=True)
    model.save(path := project.root / f"run/{step}.keras")
    return path


def configure(project, data, metrics):
    dataset = ', dataset = "valid"' if "valid =" in data else ""
    keys = f'best = {{ metric = "mae", keep = 1{dataset} }}\non = {{ best = {HOOK} }}'
    project.config(f'[jobs.j]\nwatch = "run"\ninterval = 0\ndata = {data}\nmetrics = {json.dumps(metrics)}\n{keys}')


def curve(project, metric, dataset="default"):
    return project.rows("SELECT step, value FROM results WHERE metric = ? AND dataset = ? ORDER BY 1", metric, dataset)


def hook_calls(project):
    return [json.loads(line)["step"] for line in (project.root / "events").read_text().splitlines()]


def test_scores_outlive_more_metrics_and_sets_and_come_back_with_an_undo(project):
    for name, label in (("zero", 0), ("ten", 10)):
        np.savez(project.root / f"{name}.npz", x=np.ones((4, 1)), y=np.full(4, float(label)))
    gone, kept, _ = save(project, 1, 4), save(project, 2, 2), save(project, 3, 3)
    configure(project, '"zero.npz"', ["mae"])
    project.once()
    gone.unlink(), kept.unlink()
    ids, errors = project.rows("SELECT DISTINCT step, evaluation_id FROM results"), [(1, 4), (2, 2), (3, 3)]

    configure(project, '"zero.npz"', ["mae", "mse"])
    project.once()
    assert (curve(project, "mae"), curve(project, "mse")) == (errors, [(2, 4), (3, 9)])
    assert project.rows("SELECT step, state, reason NOT NULL FROM evaluations") == [
        (1, "done", 1),
        (2, "done", 0),
        (3, "done", 0),
    ]
    scalars = EventAccumulator(str(project.state / "tensorboard/run/j/default")).Reload().Scalars
    assert ([each.step for each in scalars("mae")], [each.step for each in scalars("mse")]) == ([1, 2, 3], [2, 3])

    configure(project, '{ valid = "zero.npz", far = "ten.npz" }', ["mae"])
    project.once()
    assert (curve(project, "mae", "valid"), curve(project, "mae", "far")) == (errors, [(2, 8), (3, 7)])
    assert project.column("SELECT DISTINCT metric FROM results") == ["mae"]
    assert project.rows("SELECT step, tied FROM best") == [(2, 1)]

    attempts = project.column("SELECT max(started_at) FROM evaluations")
    configure(project, '"zero.npz"', ["mae", "mse"])
    project.once()
    assert (curve(project, "mae"), curve(project, "mse")) == (errors, [(2, 4), (3, 9)])
    assert project.column("SELECT max(started_at) FROM evaluations") == attempts
    assert sorted(project.rows("SELECT DISTINCT step, evaluation_id FROM results")) == sorted(ids)
    assert project.column("SELECT count(*) FROM all_results GROUP BY job_version ORDER BY 1") == [3, 5, 5]
    assert (hook_calls(project), project.pins()) == ([3, 2], [])

    # With a second set, the slip shares the track and the name of the ranking.
    for slip in ("ten", "zero"):
        configure(project, f'{{ valid = "{slip}.npz", same = "zero.npz" }}', ["mae"])
        project.once()
    assert project.rows("SELECT step, value FROM best") == [(2, 2)]

    configure(project, '"ten.npz"', ["mae"])
    project.once()
    assert curve(project, "mae") == [(2, 8), (3, 7)]
    assert project.rows("SELECT step, value FROM best") == [(3, 7)]


def test_other_examples_are_never_ranked_with_the_earlier_ones_and_their_order_does_not_count(project):
    project.write("data.py", DATA)
    np.save(project.root / "labels.npy", np.arange(9.0) - 4)
    configure(project, '"data.py:load"', ["mae"])
    for step in (1, 2):
        save(project, step, 4 + step)
        project.once()
    assert (project.rows("SELECT step, value FROM all_results"), project.job()["notes"]) == ([(1, 5), (2, 6)], [])
    np.save(project.root / "labels.npy", np.arange(9.0) + 10)
    save(project, 3, 7)
    project.once()
    assert curve(project, "mae") == [(1, 9), (2, 8), (3, 7)]
    assert project.rows("SELECT step, value FROM best") == [(3, 7)]
    assert "other examples" in project.job()["notes"][0]
    assert hook_calls(project) == [1, 3]


def test_data_that_is_new_each_time_holds_its_job(project):
    project.write("data.py", DATA)
    configure(project, '"data.py:drawn"', ["mae"])
    save(project, 1, 1)
    project.once()
    save(project, 2, 2)
    assert "seed whatever draws" in project.once(status=1).stderr
    assert project.states() == {1: "done", 2: "queued"}
    project.write("data.py", DATA.replace("default_rng()", "default_rng(0)"))
    project.once()


def test_a_new_version_fires_the_best_hook_only_if_it_ends_on_another_checkpoint(project):
    project.toy_config(f'best = {{ metric = "score", mode = "max" }}\non = {{ best = {HOOK} }}')
    for step in (1, 2, 3):
        project.save(step)
    for factor, calls in ((1, [3]), (2, [3]), (-1, [3, 1])):
        project.write("toy_job.py", toy.JOB.replace('content["value"]', f'{factor} * content["value"]'))
        project.once()
        assert hook_calls(project) == calls


SLIPS = {
    "another name": ("jobs.toy]", "jobs.tyo]\nexclude = '*'"),
    "a key that fails it": ("jobs.toy]", "jobs.toy]\nseed = 1"),
    "a key that scores it": ("jobs.toy]", "jobs.toy]\nseed = 2"),
}


@pytest.mark.parametrize("slip", SLIPS.values(), ids=list(SLIPS))
@pytest.mark.parametrize("restarts", [False, True])
def test_a_slip_that_is_undone_drops_no_waiting_checkpoint(project, slip, restarts):
    good = project.toy_config("retries = 0").read_text()
    paths = [project.save(1, do="assert ctx.seed != 1"), project.save(2, until="go")]
    project.start()
    wait_for(lambda: project.states() == {1: "queued", 2: "running"})
    for path in paths:
        path.unlink()
    project.config(good.replace(*slip))
    wait_for(lambda: project.rows("SELECT 1 FROM _evaluations WHERE state = 'cancelled'"))
    project.write("go", "")
    wait_for(lambda: not project.rows("SELECT 1 FROM _tracks WHERE queued OR running"))
    if restarts:
        project.run("stop")
    project.config(good)
    if restarts:
        project.start()
    project.await_rows("SELECT count(*) FROM _evaluations WHERE state = 'done' AND track_id = 1", [(2,)])
    wait_for(lambda: not project.pins())


def test_a_policy_that_is_undone_gives_back_what_it_skipped(project):
    project.toy_config()
    project.once()
    project.run("pause", "toy")
    paths = [project.save(step) for step in (1, 2)]
    project.once(status=1)
    for path in paths:
        path.unlink()
    project.run("resume", "toy")
    for keys, first in (('select = "latest"', "skipped"), ("", "done")):
        project.toy_config(keys)
        project.once()
        assert project.states() == {1: first, 2: "done"}
