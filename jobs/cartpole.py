"""A DQN for CartPole that saves with `tf.train.CheckpointManager` and keeps only its last two."""

import sys
from collections import deque

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

DISCOUNT = 0.99
ENVIRONMENTS = 8


def build() -> keras.Model:
    hidden = [keras.layers.Dense(64, activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(2)])


def train(directory: str, updates: int = 6000, saves: int = 10) -> None:
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    online, target, optimiser = build(), build(), keras.optimizers.Adam(1e-3)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=online, optimizer=optimiser), directory, 2)
    greedy = tf.function(lambda states: tf.argmax(online(states), 1))

    @tf.function
    def learn(rows: tf.Tensor) -> None:
        states, actions, ended, following = (
            rows[:, :4],
            tf.cast(rows[:, 4], tf.int32),
            rows[:, 5],
            rows[:, 6:],
        )
        future = tf.gather(target(following), greedy(following), batch_dims=1)
        with tf.GradientTape() as tape:
            values = tf.gather(online(states), actions, batch_dims=1)
            loss = tf.reduce_mean(tf.square(values - 1 - DISCOUNT * (1 - ended) * future))
        optimiser.apply(tape.gradient(loss, online.trainable_weights), online.trainable_weights)
        for slow, fast in zip(target.weights, online.weights, strict=True):
            slow.assign(0.98 * slow + 0.02 * fast)

    envs = [gym.make("CartPole-v1") for _ in range(ENVIRONMENTS)]
    states = np.array([env.reset(seed=100 + index)[0] for index, env in enumerate(envs)])
    memory: deque[np.ndarray] = deque(maxlen=20_000)
    for update in range(1, updates + 1):
        explores = random.random(ENVIRONMENTS) < max(0.05, 1 - 4 * update / updates)
        actions = np.where(explores, random.integers(2, size=ENVIRONMENTS), greedy(states))
        for index, env in enumerate(envs):
            following, _, terminated, truncated, _ = env.step(actions[index])
            memory.append(np.array([*states[index], actions[index], terminated, *following], "float32"))
            states[index] = env.reset()[0] if terminated or truncated else following
        learn(np.array([memory[row] for row in random.integers(len(memory), size=128)]))
        if update % (updates // saves) == 0:
            print(manager.save())


if __name__ == "__main__":
    train(sys.argv[1])
