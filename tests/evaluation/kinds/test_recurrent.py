"""Keras policies with a memory, against a plain loop that plays one episode at a time."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from orchestrator.core.errors import EvaluationError
from tests.support.inprocess import Scorer

KEYS = {"kind": "episodes", "env": "own.py:Drift", "episodes": 5, "lockstep": 3}
DRIFT = """
import gymnasium as gym
class Drift(gym.Env):
    '''Its reward is the action, and its episodes differ in length, so any mix-up of states shows.'''
    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Box(-99, 99, (1,))
    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 3 + seed * 2 % 5
        return self.np_random.normal(size=3).astype("float32"), {}
    def step(self, action):
        self.left -= 1
        return self.np_random.normal(size=3).astype("float32"), float(action[0]), not self.left, False, {}
class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.memory, self.head = keras.layers.GRU(3, stateful=True), keras.layers.Dense(1)
    def call(self, x):
        return self.head(self.memory(x[:, None]))
"""

exec(DRIFT, OWN := {"np": np, "keras": keras})


def by_hand(start):
    """`start` begins an episode, and returns the function that acts in it."""
    rewards = []
    for seed in range(KEYS["episodes"]):
        env, act, total, is_over = OWN["Drift"](), start(), 0.0, False
        observation = env.reset(seed=seed)[0]
        while not is_over:
            observation, reward, is_over, _, _ = env.step(np.ravel(act(observation[None])))
            total += reward
        rewards.append(total)
    return rewards


def played(folder, name="m.keras", **keys):
    score = Scorer(folder, source=DRIFT, **KEYS, **keys)
    score(name)
    assert score.settled.route == "fast"
    score(name)
    return pytest.approx([episode.reward for episode in score.result.episodes], abs=1e-4)


@pytest.mark.parametrize(("package", "batch"), [(keras, 1), (keras, 4), (tf_keras, 1)])
def test_a_stateful_model_plays_in_lockstep_with_a_state_for_each_episode(tmp_path, package, batch):
    layers = package.layers
    recurrent = [layers.LSTM(4, stateful=True, return_sequences=True), layers.GRU(2, stateful=True)]
    model = package.Sequential([package.Input((1, 3), batch_size=batch), *recurrent, layers.Dense(1)])
    name = "m.keras" if package is keras else "m.h5"
    model.save(tmp_path / name)
    forward = tf.function(model)

    def start():
        for layer in recurrent:
            layer.reset_states()
        return lambda observation: forward(np.repeat(observation[None], batch, 0))[0]

    assert by_hand(start) == played(tmp_path, name)


def test_a_subclassed_stateful_model_does_so_too(tmp_path):
    model = OWN["Subclassed"]()
    model(np.zeros((1, 3), "float32"))
    model.save_weights(tmp_path / "m.weights.h5")

    def start():
        model.memory.reset_states()
        return model

    assert by_hand(start) == played(tmp_path, "m.weights.h5", model="own.py:Subclassed")


def with_state(model, *sizes, arrange=lambda x, state: [x, *state], take=list):
    forward = tf.function(model)

    def start():
        state = [np.zeros((1, size), "float32") for size in sizes]

        def act(observation):
            action, *state[:] = take(forward(arrange(observation[None], state)))
            return action

        return act

    return by_hand(start)


def test_state_as_inputs_is_paired_by_its_wiring_whatever_its_order(tmp_path):
    x, h, c = keras.Input((1, 3), name="x"), keras.Input((3,), name="h"), keras.Input((3,), name="c")
    output, next_h, next_c = keras.layers.LSTM(3, return_state=True)(x, initial_state=[h, c])
    action, value = (keras.layers.Dense(1, name=name)(output) for name in ("action", "value"))
    model = keras.Model({"x": x, "h": h, "c": c}, [action, next_h, next_c, value])
    model.save(tmp_path / "m.keras")
    expected = with_state(
        model, 3, 3, arrange=lambda x, state: {"x": x, "h": state[0], "c": state[1]}, take=lambda outputs: outputs[:3]
    )
    assert expected == played(tmp_path, output="action", summaries=["metrics", "activations"])
    with pytest.raises(EvaluationError, match="set `output` to one of: action, value"):
        played(tmp_path)


def test_state_of_the_models_own_making_is_paired_by_its_shape_or_by_the_key(tmp_path):
    def save(*sizes):
        x = keras.Input((1, 3))
        state = [keras.Input((size,), name=f"in{n}") for n, size in enumerate(sizes)]
        joined = keras.layers.Concatenate()([keras.layers.Flatten()(x), *state])
        outputs = [keras.layers.Dense(size, "tanh", name=f"out{n}")(joined) for n, size in enumerate(sizes)]
        model = keras.Model([x, *state], [keras.layers.Dense(1)(joined), *outputs])
        model.save(tmp_path / "m.keras")
        return with_state(model, *sizes)

    assert save(2, 4) == played(tmp_path)
    expected = save(2, 2)
    with pytest.raises(EvaluationError, match="set state = "):
        played(tmp_path)
    assert expected == played(tmp_path, state={"in0": "out0", "in1": "out1"})
