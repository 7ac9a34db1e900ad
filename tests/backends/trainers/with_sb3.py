"""Stable-Baselines3. With `live`, it trains beside a daemon until that tells it to stop."""

import base64
import json
import os
import pickle
import sys
import zipfile
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from cases import await_row, case, fails, scores, write_all

EPISODES = 3
OFF_POLICY = {"learning_starts": 20, "buffer_size": 500, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
ON_POLICY = {"n_steps": 32, "policy_kwargs": {"net_arch": {"pi": [8], "vf": [4]}, "activation_fn": torch.nn.ReLU}}


def own(agent, name):
    rewards = []
    for seed in range(EPISODES):
        env = make_vec_env(name, seed=seed)
        if trained_behind := agent.get_vec_normalize_env():
            env = VecNormalize(env, training=False, norm_obs=trained_behind.norm_obs)
            env.obs_rms = deepcopy(getattr(trained_behind, "obs_rms", None))
        rewards.append(evaluate_policy(agent, env, 1)[0])
    return {"reward_mean": float(np.mean(rewards))}


def train(run, kind, name, settings, wrap=lambda env: env, policy="MlpPolicy", **keys):
    agent = kind(policy, wrap(make_vec_env(name)), seed=0, device="cpu", **deepcopy(settings)).learn(64)
    agent.save(run / "agent")
    expected = scores({"agent.zip": own(agent, name)}, {"agent.zip": agent.num_timesteps}, **{"env": name} | keys)
    return agent, expected


@case
def ppo_with_a_schedule(run):
    return train(run, sb3.PPO, "CartPole-v1", ON_POLICY | {"learning_rate": lambda left: left * 1e-2})[1]


@case
def a2c_with_noise_by_state(run):
    return train(run, sb3.A2C, "Pendulum-v1", ON_POLICY | {"use_sde": True})[1]


@case
def dqn(run):
    return train(run, sb3.DQN, "CartPole-v1", OFF_POLICY, summaries=["metrics", "weights", "activations"])[1]


@case
def dqn_on_a_discrete_observation(run):
    return train(run, sb3.DQN, "Taxi-v4", OFF_POLICY)[1]


@case
def recurrent_ppo_behind_statistics(run):
    from sb3_contrib import RecurrentPPO

    options = {"net_arch": [], "lstm_hidden_size": 8, "n_lstm_layers": 2}
    settings = {"n_steps": 32, "batch_size": 32, "learning_rate": 0.03, "policy_kwargs": options}
    agent, expected = train(run, RecurrentPPO, "Pendulum-v1", settings, VecNormalize, "MlpLstmPolicy")
    agent.get_vec_normalize_env().save(run / "vecnormalize.pkl")
    return expected


@case
def td3(run):
    return train(run, sb3.TD3, "Pendulum-v1", OFF_POLICY)[1]


@case
def sac_with_statistics_beside_it(run):
    agent, expected = train(run, sb3.SAC, "Pendulum-v1", OFF_POLICY, VecNormalize, best={"metric": "reward_mean"})
    agent.get_vec_normalize_env().save(run / "vec_normalize.pkl")
    return expected


@case
def sac_without_them(run):
    train(run, sb3.SAC, "Pendulum-v1", OFF_POLICY, VecNormalize)
    return fails("trained behind VecNormalize", env="Pendulum-v1")


@case
def ppo_without_them(run):
    train(run, sb3.PPO, "CartPole-v1", ON_POLICY, VecNormalize)
    return fails("trained behind VecNormalize", env="CartPole-v1")


@case
def another_agents_statistics(run):
    normalised = train(run, sb3.PPO, "Pendulum-v1", ON_POLICY, VecNormalize)[0]
    normalised.get_vec_normalize_env().save(run / "vecnormalize.pkl")
    return train(run, sb3.PPO, "Pendulum-v1", ON_POLICY)[1]


@case
def statistics_of_a_later_step(run):
    agent = train(run, sb3.PPO, "CartPole-v1", ON_POLICY, VecNormalize)[0]
    agent.learn(128).get_vec_normalize_env().save(run / "vecnormalize.pkl")
    return fails("is from about step .* `normalize`", env="CartPole-v1")


@case
def statistics_that_went_on_through_a_second_training(run):
    agent = train(run, sb3.PPO, "CartPole-v1", ON_POLICY, VecNormalize)[0]
    agent.learn(64).save(run / "agent")
    agent.get_vec_normalize_env().save(run / "vecnormalize.pkl")
    return scores({"agent.zip": own(agent, "CartPole-v1")}, env="CartPole-v1")


@case
def only_rewards_normalised(run):
    return train(
        run, sb3.PPO, "CartPole-v1", ON_POLICY, lambda env: VecNormalize(env, norm_obs=False), normalize=False
    )[1]


class Switches(gym.Env):
    observation_space = gym.spaces.Dict({"level": gym.spaces.Box(-9, 9, (2,)), "mode": gym.spaces.Discrete(3)})
    action_space = gym.spaces.MultiDiscrete([3, 2])

    def _observe(self):
        return {"level": self.np_random.uniform(1, 9, 2).astype("float32"), "mode": int(self.np_random.integers(3))}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 20
        return self._observe(), {}

    def step(self, action):
        self.left -= 1
        return self._observe(), float(action[0] + 3 * action[1]), not self.left, False, {}


@case
def parts_and_several_actions(run):
    return train(run, sb3.PPO, Switches, ON_POLICY, policy="MultiInputPolicy", env="trainer.py:Switches")[1]


@case
def other_actions(run):
    train(run, sb3.PPO, "Pendulum-v1", ON_POLICY)
    return fails("the agent's actions are", env="MountainCarContinuous-v0")


class Lives(gym.Wrapper):
    """As for Atari: training sees clipped rewards, and an end at each lost life."""

    is_over = True

    def reset(self, **options):
        if self.is_over or options.get("seed") is not None:
            self.last, _ = self.env.reset(**options)
        self.left = 4
        return self.last, {}

    def step(self, action):
        self.last, reward, terminated, truncated, info = self.env.step(action)
        self.is_over, self.left = terminated or truncated, self.left - 1
        return self.last, reward / 10, terminated or not self.left, truncated, info


def with_lives():
    return DummyVecEnv([with_lives_alone])


def with_lives_alone():
    return Lives(Monitor(gym.make("CartPole-v1")))


def stacked():
    return VecFrameStack(with_lives(), 3)


def played_by_the_library(run, agent, make, evaluate=evaluate_policy):
    agent.learn(32).save(run / "agent")
    found = []
    for seed in range(EPISODES):
        (env := make()).seed(seed)
        found.append(evaluate(agent, env, 1, return_episode_rewards=True, warn=False))
    reward, length = np.mean(found, axis=(0, 2))
    return {"agent.zip": {"reward_mean": reward, "length_mean": length}}


@case
def rewards_and_ends_of_the_monitor(run):
    agent = sb3.A2C("MlpPolicy", with_lives(), seed=0)
    return scores(played_by_the_library(run, agent, with_lives), env="trainer.py:with_lives_alone")


@case
def a_vectorised_environment(run):
    agent = sb3.A2C("MlpPolicy", stacked(), seed=0)
    return scores(played_by_the_library(run, agent, stacked), env="trainer.py:stacked")


class Masked(Switches):
    action_space = gym.spaces.Discrete(3, start=1)

    def action_masks(self):
        return np.arange(3) != self.left % 3

    def step(self, action):
        return super().step([action, 0])


@case
def action_masks_and_a_start_that_is_ignored(run):
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.maskable.evaluation import evaluate_policy as with_masks

    agent = MaskablePPO("MultiInputPolicy", Masked(), n_steps=32, batch_size=32, seed=0)
    expected = played_by_the_library(run, agent, lambda: DummyVecEnv([Masked]), with_masks)
    return scores(expected, env="trainer.py:Masked")


def unbounded():
    space = gym.spaces.Box(-np.inf, np.inf, (4,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda seen: seen + 50, space)


@case
def dqn_whose_scale_shows_that_it_lacks_statistics(run):
    train(run, sb3.DQN, unbounded, OFF_POLICY | {"learning_starts": 100}, VecNormalize)
    return fails("trained behind VecNormalize", env="trainer.py:unbounded")


class Features(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        self.layer = torch.nn.Linear(4, 5)

    def forward(self, observations):
        return self.layer(observations)


OWN_FEATURES = {"n_steps": 32, "policy_kwargs": {"features_extractor_class": Features}}


@case
def class_of_the_script(run):
    train(run, sb3.A2C, "CartPole-v1", OWN_FEATURES)
    return fails("holds code.*set trust = true", env="CartPole-v1")


@case
def class_of_the_script_trusted(run):
    return train(run, sb3.A2C, "CartPole-v1", OWN_FEATURES, trust=True)[1]


@case
def class_in_imports(run):
    import trainer

    return train(run, sb3.A2C, "CartPole-v1", trainer.OWN_FEATURES, imports=["trainer.py"])[1]


class Trap:
    def __reduce__(self):
        return os.system, ("touch sprung",)


@case
def code_in_its_pickles(run):
    train(run, sb3.PPO, "CartPole-v1", ON_POLICY)
    with zipfile.ZipFile(run / "agent.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    trap = {":serialized:": base64.b64encode(pickle.dumps(Trap())).decode()}
    members["data"] = json.dumps(json.loads(members["data"]) | {"policy_kwargs": trap, "lr_schedule": trap})
    with zipfile.ZipFile(run / "agent.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return fails("set trust = true", env="CartPole-v1")


def live():
    from orchestrator.callbacks import should_stop

    class Saving(CheckpointCallback):
        def _on_step(self):
            super()._on_step()
            if self.n_calls % self.save_freq == 0:
                measured[self.num_timesteps] = own(self.model, "CartPole-v1")
                await_row(f"run/rl_model_{self.num_timesteps}_steps.zip")
            return not should_stop("run")

    measured, agent = {}, sb3.PPO("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1", 2)), device="cpu", **ON_POLICY)
    agent.learn(100_000, Saving(50, "run", save_vecnormalize=True))
    Path("live.json").write_text(json.dumps({"scores": measured, "reason": should_stop("run")}))


if __name__ == "__main__" and sys.argv[1:]:
    live()
elif __name__ == "__main__":
    torch.set_num_threads(1)
    write_all(kind="episodes", episodes=EPISODES)
