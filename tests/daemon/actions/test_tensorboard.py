import json
import re
import sys
import urllib.request

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.project import wait_for

pytestmark = pytest.mark.slow


def events(project, path):
    return EventAccumulator(str(project.state / "tensorboard" / path), size_guidance={"histograms": 0}).Reload()


def points(project):
    found = events(project, "run/toy/default")
    return [(event.step, event.value) for event in found.Scalars("score")]


def test_late_steps_resumes_retries_and_restarts_leave_one_point_a_step_in_order(project):
    project.toy_config()
    project.save(10, do="ctx.episode(3, 1); ctx.episode(5, 1)")
    project.save(30, do="if not Path('tried').exists(): Path('tried').touch(); os._exit(1)")
    project.once()
    project.save(40)
    project.once()
    assert points(project) == [(10, 10), (30, 30), (40, 40)]
    project.save(20)
    running = events(project, "run/toy/default")
    project.once()
    assert points(project) == [(10, 10), (20, 20), (30, 30), (40, 40)]
    project.save(30, 99)
    project.once()
    project.once()
    assert points(project) == [(10, 10), (20, 20), (30, 99)]
    assert [(event.step, event.value) for event in running.Reload().Scalars("score")] == points(project)
    (rewards,) = events(project, "run/toy/default").Histograms("rewards")
    assert (rewards.step, rewards.histogram_value.sum) == (10, 8)


def test_no_summaries_means_no_files(project):
    project.toy_config("summaries = []")
    project.save(1)
    project.once()
    assert not (project.state / "tensorboard").exists()


def test_named_sets_overlay_in_a_real_tensorboard_and_broken_weights_are_named(project):
    images = np.random.default_rng(0).random((12, 6, 6, 1))
    for name, label in (("pos", 1), ("neg", 0)):
        np.savez(project.root / f"{name}.npz", x=images, y=np.full(12, label))
    model = keras.Sequential(
        [keras.Input((6, 6, 1)), keras.layers.Flatten(), keras.layers.Dense(1, "sigmoid", name="d")], name="net"
    )
    model.compile(keras.optimizers.SGD(0.25), "binary_crossentropy")
    (project.root / "run").mkdir()
    model.save(project.root / "run/ckpt-5.keras")
    norm = np.linalg.norm(model.weights[0].numpy())
    model.weights[1].assign([np.nan])
    model.save(project.root / "run/ckpt-9.keras")
    keys = 'summaries = ["metrics", "images", "activations", "weights", "gradients", "graph"]\ndump = "^d$"'
    project.config(
        f'[jobs.j]\nwatch = "run"\ndata = {{ valid_pos = "pos.npz", valid_neg = "neg.npz" }}\nmetrics '
        f'= ["loss"]\n{keys}'
    )
    project.once()
    positive, negative = (events(project, f"run/j/valid_{name}") for name in ("pos", "neg"))
    assert positive.Tags() == negative.Tags()
    assert (len(positive.Tags()["images"]), positive.Tags()["graph"]) == (10, True)
    assert positive.Scalars("learning_rate")[0].value == 0.25
    kernel, bias = (weight.path for weight in keras.models.load_model(project.root / "run/ckpt-5.keras").weights)
    assert positive.Scalars(f"weights/{kernel}/norm")[0].value == pytest.approx(norm)
    assert project.rows("SELECT evaluation_id, name FROM variables WHERE non_finite") == [(2, bias)]
    assert f"NaN or infinite weights in {bias}" in project.run("board").stdout
    assert project.run("tensors", "2", "--non-finite").stdout.startswith("d is the first")
    assert "(12, 1)" in project.run("tensors", "run@5").stdout
    project.run("tensors", "1", "d", "-o", "d.npy")
    assert np.load(project.root / "d.npy").shape == (12, 1)

    arguments = ["--logdir", project.state / "tensorboard", "--host", "127.0.0.1", "--port", 0]
    project.spawn(sys.executable, "-m", "tensorboard.main", *arguments, log="tensorboard.log")
    address = wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", (project.root / "tensorboard.log").read_text()))[0]

    def sets_with_loss():
        with urllib.request.urlopen(f"{address}/data/plugin/scalars/tags") as answer:
            return {run for run, tags in json.load(answer).items() if "loss" in tags}

    wait_for(lambda: sets_with_loss() == {"run/j/valid_pos", "run/j/valid_neg"})


def test_the_servers_python_loader_shows_a_rewritten_file_once(project):
    project.toy_config()
    project.save(1), project.save(3)
    project.once()
    loader = plugin_event_accumulator.EventAccumulator(str(project.state / "tensorboard/run/toy/default")).Reload()
    project.save(2)
    project.once()
    assert [event.step for event in loader.Reload().Tensors("score")] == [1, 2, 3]
