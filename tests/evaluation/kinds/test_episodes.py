import gymnasium as gym
import keras
import numpy as np
import pytest
from scipy.stats import trim_mean

from orchestrator.analysis import paired
from orchestrator.core.errors import EvaluationError, JobError
from tests.support.inprocess import Scorer
from tests.support.models import save_graph


def linear(path, kernel):
    kernel = np.array(kernel, "float32")
    model = keras.Sequential([keras.Input(kernel.shape[:1]), keras.layers.Dense(kernel.shape[1], use_bias=False)])
    model.set_weights([kernel])
    model.save(path)
    return kernel


def one_at_a_time(name, act, seeds):
    rewards = []
    for seed in seeds:
        env, total, is_over = gym.make(name), 0.0, False
        observation = env.reset(seed=seed)[0]
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, is_over = total + reward, terminated or truncated
        rewards.append(total)
    return rewards


@pytest.mark.parametrize("lockstep", [1, 4, 128])
def test_lockstep_equals_playing_one_at_a_time(tmp_path, lockstep):
    kernel = linear(tmp_path / "m.keras", [[0, 0], [0, 0], [-1, 1], [0, 0]])
    rewards = one_at_a_time("CartPole-v1", lambda observation: int(np.argmax(observation @ kernel)), range(7, 18))
    assert len(set(rewards)) > 5
    score = Scorer(tmp_path, kind="episodes", env="CartPole-v1", episodes=11, lockstep=lockstep)
    measures = {"mean": np.mean, "std": np.std, "min": min, "max": max, "iqm": lambda values: trim_mean(values, 0.25)}
    expected = {f"reward_{name}": measure(rewards) for name, measure in measures.items()} | {
        "length_mean": np.mean(rewards)
    }
    assert score("m.keras", seed=7) == score("m.keras", seed=7) == pytest.approx(expected)
    found = [
        (each.seed, each.reward, each.terminated, each.truncated, each.seconds > 0) for each in score.result.episodes
    ]
    assert found == [(seed, reward, True, False, True) for seed, reward in enumerate(rewards, start=7)]


def test_continuous_actions_are_clipped(tmp_path):
    kernel = linear(tmp_path / "m.keras", [[0], [0], [-4]])
    rewards = one_at_a_time("Pendulum-v1", lambda observation: np.clip(observation @ kernel, -2, 2), range(3))
    assert Scorer(tmp_path, kind="episodes", env="Pendulum-v1", episodes=3)("m.keras")["reward_mean"] == pytest.approx(
        np.mean(rewards)
    )


ENDLESS = """
import gymnasium as gym
class Endless(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(20)
    def reset(self, seed=None): return np.ones(4, "float32"), {}
    def step(self, action): return np.ones(4, "float32"), action, False, False, {}
def worst(outputs): return outputs.argmin(1)
"""


def test_max_steps_actions_and_policy_with_a_graph(tmp_path):
    save_graph(tmp_path / "m")
    order = np.random.default_rng(1).normal(size=(4, 3)).sum(0).argsort()
    keys = {"source": ENDLESS, "kind": "episodes", "env": "own.py:Endless", "max_steps": 5}
    for more, index in (({}, order[-1]), ({"policy": "own.py:worst"}, order[0])):
        score = Scorer(tmp_path, actions=[10, 11, 12], **keys, **more)
        assert score("m")["reward_mean"] == 5 * (10 + index)
        assert {(each.length, each.terminated, each.truncated) for each in score.result.episodes} == {(5, False, True)}
    with pytest.raises(EvaluationError, match="3 outputs, but there are 20 actions"):
        Scorer(tmp_path, **keys)("m")


def test_nan_chooses_no_action(tmp_path):
    linear(tmp_path / "m.keras", np.full((4, 2), np.nan))
    with pytest.raises(EvaluationError, match="NaN"):
        Scorer(tmp_path, kind="episodes", env="CartPole-v1")("m.keras")


def test_imports_may_register_the_environment(tmp_path):
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]).save(tmp_path / "m.keras")
    source = """
        import gymnasium
        gymnasium.register("Brief-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=5)
    """
    assert (
        Scorer(tmp_path, source=source, kind="episodes", env="Brief-v0", imports=["own.py"])("m.keras")["reward_mean"]
        == 5
    )


@pytest.mark.parametrize("reset", ["self: np.zeros(4)", "self, **_: np.zeros(4)", "self, seed: (np.zeros(4), {})"])
def test_an_environment_of_the_old_gym_is_named_as_such(tmp_path, reset):
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]).save(tmp_path / "m.keras")
    source = f"""
        from gymnasium import spaces
        class Old:
            action_space, observation_space = spaces.Discrete(2), spaces.Box(-1, 1, (4,))
            reset = lambda {reset}
            step = lambda self, action: (np.zeros(4), 1.0, True, {{}})
            close = lambda self: None
    """
    with pytest.raises(JobError, match="old `gym` interface"):
        Scorer(tmp_path, source=source, kind="episodes", env="own.py:Old")("m.keras")


GOALS = """
import gymnasium as gym
class Goal(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        self.seed, self.steps = seed, 0
        return np.ones(4, "float32"), {}
    def step(self, action):
        self.steps += 1
        is_over = self.steps > self.seed
        info = {"distance": self.seed * self.steps, "note": "far"}
        if is_over: info["is_success"] = self.seed % 2 == 0
        return np.ones(4, "float32"), 1, is_over, False, info
"""


def test_success_and_other_entries_come_from_each_episodes_last_info(tmp_path):
    linear(tmp_path / "m.keras", np.ones((4, 2)))
    keys = {"source": GOALS, "kind": "episodes", "env": "own.py:Goal", "episodes": 6, "max_steps": 3}
    score = Scorer(tmp_path, info=["distance"], **keys)
    scores = score("m.keras")
    # The last three are cut off, and so say nothing of success.
    assert (scores["success_rate"], scores["distance_mean"]) == pytest.approx((2 / 6, np.mean([0, 2, 6, 9, 12, 15])))
    assert paired.values_of(score.result.outcomes["default", "success_rate"]).tolist() == [1, 0, 1, 0, 0, 0]
    assert "success_rate" not in score("m.keras", seed=9)
    assert Scorer(tmp_path, best={"metric": "success_rate"}, **keys)("m.keras", seed=9)["success_rate"] == 0
    for name, reason in (("distanse", "did you mean 'distance'"), ("note", "must be one number")):
        with pytest.raises(EvaluationError, match=reason):
            Scorer(tmp_path, info=name, **keys)("m.keras")
