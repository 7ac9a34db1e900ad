"""Models and data of many kinds, each with the scores that Keras and scikit-learn give it.

`python -m tests.support.combinations FIRST COUNT` tries those seeds and prints the counts.
"""

import math
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from orchestrator.core.errors import EvaluationError, JobError, describe
from tests.support.answers import EXAMPLES, LENGTH, WIDTH, by_scikit_learn, draw, written_labels
from tests.support.inprocess import Scorer
from tests.support.models import HAS_ORBAX, save_with_orbax

SOURCE = """
import tf_keras

def make(package, case):
    layers, count = package.layers, case["columns"]
    shape = {{"examples": (), "tokens": ({length},), "pixels": ({length}, 2)}}[case["positions"]]
    x = package.Input((*shape, {width}))
    hidden = layers.Dense(6, "tanh")(layers.Masking()(x) if case["hiding"] == "mask" else x)
    match case["ending"]:
        case "blend":
            y = layers.Average()([layers.Dense(1, "sigmoid")(hidden) for _ in range(2)])
        case "joined sigmoids":
            y = layers.Concatenate()([layers.Dense(1, "sigmoid")(hidden) for _ in range(count)])
        case "softmax layer":
            y = layers.Activation("softmax")(layers.Dense(count)(hidden))
        case ending:
            y = layers.Dense(count, "linear" if ending == "two logits" else ending)(hidden)
    model = package.Model(x, y)
    if case["loss"]:
        metrics = ["mae"] if case["task"] == "regression" else ["accuracy"]
        model.compile("sgd", loss_of(package.losses, case), metrics=metrics, run_eagerly=True)
    return model

def loss_of(losses, case):
    from_logits = case["ending"] in ("linear", "two logits", "log_softmax")
    if case["loss"] in ("mse", "huber", "hinge"):
        return case["loss"]
    focal = "Focal" * (case["loss"] == "focal")
    if case["task"] == "multilabel" or case["columns"] == 1:
        return getattr(losses, f"Binary{{focal}}Crossentropy")(from_logits=from_logits)
    if case["labels"] == "one-hot":
        return getattr(losses, f"Categorical{{focal}}Crossentropy")(from_logits=from_logits)
    void = 255 if case["hiding"] == "void" else None
    return losses.SparseCategoricalCrossentropy(from_logits=from_logits, ignore_class=void)

def build():
    return make(tf_keras if "keras2" in CASE["format"] else keras, CASE)

CASE = {case}
"""


def save(model, case, folder):
    """Returns the checkpoint's name and the job's keys for it."""
    match case.format:
        case "weights":
            model.save_weights(folder / "m.weights.h5")
            return "m.weights.h5", {"model": "own.py:build"}
        case "checkpoint":
            tf.train.Checkpoint(model=model).write(str(folder / "m"))
            return "m", {"model": "own.py:build"}
        case "orbax" if HAS_ORBAX:
            save_with_orbax(model, folder / "run")
            return "run/0", {}
        case "export":
            model.export(folder / "m", verbose=False)
        case "keras2-export":
            model.save(str(folder / "m"))
        case _:
            name = "m.keras" if case.format in ("keras", "orbax") else "m.h5"
            model.save(str(folder / name))
            return name, {}
    return "m", {}


def by_keras(model, case, x, true, weights):
    """None where Keras cannot score this data itself."""
    if not case.loss or "export" in case.format or case.hiding == "-100":
        return None
    if case.hiding == "void" and case.columns == 1:
        return None
    y = np.eye(case.columns)[true] if case.labels == "one-hot" else true
    y = y[..., None] if case.task == "binary" and case.columns == 1 else y
    if weights is not None and weights.ndim == 1 and case.positions != "examples":
        weights = np.broadcast_to(weights.reshape(-1, *[1] * (x.ndim - 2)), x.shape[:-1])
    options = {"sample_weight": weights, "batch_size": case.batch_size or 512, "verbose": 0}
    return model.evaluate(x, y.astype("float32"), **options)[0]


def try_one(seed, folder):
    """Returns "right", or a refusal whose advice gave the right scores. Raises AssertionError for a wrong number."""
    random = np.random.default_rng(seed)
    case, scope = draw(random), {"keras": keras}
    exec(source := SOURCE.format(case=vars(case), width=WIDTH, length=LENGTH), scope)
    model = scope["build"]()
    model.set_weights([case.scale * random.normal(size=array.shape) for array in model.get_weights()])
    shape = (EXAMPLES, *model.input_shape[1:-1])
    x, counts = random.normal(size=(*shape, WIDTH)).astype("float32"), np.ones(shape, bool)
    if case.hiding:
        is_padded = case.hiding == "mask"
        counts = (
            np.arange(LENGTH) < random.integers(1, LENGTH + 1, (EXAMPLES, 1))
            if is_padded
            else random.random(shape) > 0.2
        )
        x = x * counts[..., None] if is_padded else x
    outputs = np.asarray(model(x), float)
    if case.task in ("binary", "multiclass"):
        true = random.integers(max(2, case.columns), size=shape)
    else:
        true = (
            random.normal(size=outputs.shape) if case.task == "regression" else random.integers(2, size=outputs.shape)
        )
    weights = case.weights and random.uniform(0.2, 2, shape if case.weights == "positions" else EXAMPLES)
    spread = np.broadcast_to(
        1.0 if weights is None else weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim)), shape
    )
    right = by_scikit_learn(case, true[counts], outputs[counts], spread[counts])
    is_ignored = ~counts & (case.hiding != "mask")
    if (
        loss := by_keras(model, case, x, np.where(is_ignored, 255, true) if is_ignored.any() else true, weights)
    ) is not None:
        right["loss"] = loss
    labels, keys = written_labels(case, true, is_ignored)
    name, loading = save(model, case, folder)
    keys |= loading | ({"batch_size": case.batch_size} if case.batch_size else {})
    arrays = {"x": x, "y": labels} | ({} if weights is None else {"weight": weights})

    def scored(**more):
        with patch.dict(os.environ, TF_NUM_INTRAOP_THREADS=str(case.threads)):
            return Scorer(folder, arrays=arrays, source=source, metrics=list(right), **keys | more)(name)

    try:
        outcome, found = "right", scored()
    except (JobError, EvaluationError) as refusal:
        # Only an export, which has lost its mask, leaves real doubt.
        assert "give them a weight of 0" in str(refusal) and "export" in case.format, refusal
        arrays["weight"] = spread * counts
        outcome, found = f"{refusal} ({case})", scored()
    wrong = {
        key: (found[key], value)
        for key, value in right.items()
        if not math.isclose(found[key], value, rel_tol=2e-3, abs_tol=2e-4)
    }
    assert not wrong, f"seed {seed}: ours and theirs are {wrong} for {case}"
    return outcome


def main(first, count):
    warnings.simplefilter("ignore")
    outcomes = Counter()
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome = try_one(seed, Path(folder))
            except Exception as error:
                outcome = f"WRONG {describe(error)} {draw(np.random.default_rng(seed))}"
        if outcome.startswith("WRONG"):
            print(seed, outcome, flush=True)
        outcomes["wrong" if outcome.startswith("WRONG") else "right" if outcome == "right" else "refused"] += 1
        keras.backend.clear_session(free_memory=False)
        tf_keras.backend.clear_session()
    print(dict(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
