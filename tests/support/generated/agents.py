"""Agents across algorithms and wrappers, against `evaluate_policy`."""

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from orchestrator.core.usercode import import_module

BACKEND = "orchestrator.backends.torch.sb3.backend"
CHOICES = {
    "algorithm": ["PPO", "A2C", "DQN", "QRDQN", "MaskablePPO", "SAC", "TD3", "PPO on Pendulum"],
    "inside": [None, "scaled rewards", "stacked frames", "shifted observations"],
    "monitor": [None, "Monitor", "Monitor", "VecMonitor"],
    "outside": [None, "clipped rewards", "lives"],
    "vector": [None, "one", "stacked frames"],
    "statistics": [None] * 9 + ["beside it"] * 6 + ["elsewhere"],
}
EPISODES = 4
SOURCE = """
import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor

CASE = {case}


class Lives(gym.Wrapper):
    is_over = True

    def reset(self, **options):
        if self.is_over or options.get("seed") is not None:
            self.last, _ = self.env.reset(**options)
        self.left = 6
        return self.last, {{}}

    def step(self, action):
        self.last, reward, terminated, truncated, info = self.env.step(action)
        self.is_over, self.left = terminated or truncated, self.left - 1
        return self.last, reward, terminated or not self.left, truncated, info


class Masks(gym.Wrapper):
    def action_masks(self):
        angle = self.unwrapped.state[2]
        return np.array([angle < 0.05, angle > -0.05])


def single():
    is_continuous = CASE["algorithm"] in ("SAC", "TD3", "PPO on Pendulum")
    env = gym.make("Pendulum-v1" if is_continuous else "CartPole-v1", max_episode_steps=30)
    env = Masks(env) if CASE["algorithm"] == "MaskablePPO" else env
    match CASE["inside"]:
        case "scaled rewards":
            env = gym.wrappers.TransformReward(env, lambda reward: reward * 3)
        case "stacked frames":
            env = gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 2))
        case "shifted observations":
            space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
            env = gym.wrappers.TransformObservation(env, lambda seen: seen + 1, space)
    env = Monitor(env) if CASE["monitor"] == "Monitor" else env
    match CASE["outside"]:
        case "clipped rewards":
            env = gym.wrappers.ClipReward(env, -0.1, 0.1)
        case "lives":
            env = Lives(env)
    return env


def vectorised():
    env = DummyVecEnv([single])
    env = VecMonitor(env) if CASE["monitor"] == "VecMonitor" else env
    return VecFrameStack(env, 2) if CASE["vector"] == "stacked frames" else env
"""


def write(folder, random, **case):
    (folder / "made.py").write_text(SOURCE.format(case=case))
    made, name = import_module("made.py", folder), case["algorithm"].split()[0]
    is_on_policy = name in ("PPO", "A2C", "MaskablePPO")
    if case["statistics"] == "elsewhere" and not is_on_policy:
        case["statistics"] = "beside it"  # The file of such an agent need not show that it had any.
    settings = {"n_steps": 16} if is_on_policy else {"buffer_size": 100, "learning_starts": 100}
    env = VecNormalize(made.vectorised()) if case["statistics"] else made.vectorised()
    kind = getattr(sb3, name, None) or getattr(sb3_contrib, name)
    agent = kind("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, seed=int(random.integers(1000)), **settings)
    agent.learn(32)
    for weight in agent.policy.parameters():
        weight.data += torch.randn_like(weight) * 0.3
    agent.save(folder / "agent")
    statistics = "vecnormalize.pkl" if case["statistics"] == "beside it" else "other.pkl"
    if case["statistics"]:
        env.save(folder / statistics)

    found, evaluate = [], evaluate_with_masks if name == "MaskablePPO" else evaluate_policy
    for seed in range(EPISODES):
        env = made.vectorised()
        if case["statistics"]:
            env = VecNormalize.load(folder / statistics, env)
            env.training = env.norm_reward = False
        env.seed(seed)
        found.append(evaluate(kind.load(folder / "agent"), env, 1, return_episode_rewards=True, warn=False))
    reward, length = np.mean(found, axis=(0, 2))
    is_vectorised = case["vector"] or case["monitor"] == "VecMonitor"
    keys = {
        "kind": "episodes",
        "env": "made.py:vectorised" if is_vectorised else "made.py:single",
        "episodes": EPISODES,
    }
    remedy = ("`normalize`", {"normalize": statistics}) if case["statistics"] == "elsewhere" else None
    return "agent.zip", keys, {"reward_mean": reward, "length_mean": length}, remedy
