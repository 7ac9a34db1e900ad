"""A policy for Pendulum that needs the observation statistics of its training.

They are variables of the agent, so each checkpoint holds its own, a restore brings them back, and
evaluation applies them without updating them.
"""

import sys

import gymnasium as gym
import numpy as np
import tensorflow as tf


class Agent(tf.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean = tf.Variable(tf.zeros(3), trainable=False, name="mean")
        self.deviation = tf.Variable(tf.ones(3), trainable=False, name="deviation")
        self.gains = tf.Variable(tf.zeros((3, 1)), name="gains")

    def __call__(self, observations: tf.Tensor) -> tf.Tensor:
        return (observations - self.mean) / self.deviation @ self.gains


def build() -> Agent:
    return Agent()


def train(directory: str, rounds: int = 4) -> None:
    """Random search: each round keeps the best of a few perturbed gains."""
    agent, env, random = build(), gym.make("Pendulum-v1"), np.random.default_rng(0)
    step = tf.Variable(0)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(agent=agent, step=step), directory, None)
    seen: list[np.ndarray] = []

    def play(gains: np.ndarray) -> float:
        mean, deviation, total = agent.mean.numpy(), agent.deviation.numpy(), 0.0
        observation = env.reset(seed=100)[0]
        for _ in range(200):
            seen.append(observation)
            observation, reward, *_ = env.step(np.clip((observation - mean) / deviation @ gains, -2, 2))
            total += float(reward)
        return total

    for _ in range(rounds):
        agent.gains.assign(max((agent.gains.numpy() + random.normal(size=(3, 1)) for _ in range(8)), key=play))
        agent.mean.assign(np.mean(seen, 0))
        agent.deviation.assign(np.std(seen, 0) + 1e-6)
        step.assign_add(8)
        print(manager.save())


if __name__ == "__main__":
    train(sys.argv[1])
