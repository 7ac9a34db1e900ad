import json

import keras
import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

pytestmark = pytest.mark.slow
OWN = """
import os, gymnasium as gym, numpy as np

class Walk(gym.Env):
    metadata = {"render_modes": ["rgb_array"]}
    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        self.place = self.steps = 0
        return np.ones(4, "float32"), {}
    def step(self, action):
        self.place += action
        self.steps += 1
        reward = action + os.path.exists("windy")
        return np.ones(4, "float32"), reward, self.steps == 40, False, {"is_success": self.place > 20}
    def render(self):
        if self.render_mode == "rgb_array" and not os.path.exists("blind"):
            return np.full((8, 8, 3), [self.place, self.steps, 0], "uint8")

def sample(outputs):
    return np.random.randint(2, size=len(outputs))
"""


def test_a_sampling_policys_worst_episode_is_replayed_from_its_kept_copy(project):
    project.write("own.py", OWN)
    project.config(
        '[jobs.j]\nkind = "episodes"\nwatch = "run"\nenv = "own.py:Walk"\npolicy = "own.py:sample"\nseed = 5'
    )
    (project.root / "run").mkdir()
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]).save(project.root / "run/1.keras")
    project.once()
    (project.root / "run/1.keras").unlink()
    rewards = dict(project.rows("SELECT seed, reward FROM episodes"))

    def last_place(*options):
        project.run("replay", "best", "-o", "walk.gif", *options)
        with Image.open(project.root / "walk.gif") as film:
            film.seek(40)
            return film.convert("RGB").getpixel((0, 0))[0]

    best_seed = max(rewards, key=rewards.get)
    assert last_place() == min(rewards.values()) < last_place("--seed", best_seed) == rewards[best_seed]
    assert "its seeds are 5, 6" in project.run("replay", "best", "-o", "no.gif", "--seed", 0, status=1).stderr
    for flag, reason in (("windy", "this is another episode"), ("blind", "the environment cannot render")):
        project.write(flag, "")
        assert reason in project.run("replay", "best", "-o", "no.gif", status=1).stderr
    assert not (project.root / "no.gif").exists()

    successes = int(np.sum(np.array(list(rewards.values())) > 20))
    project.run("export", "best", "-o", "ship")
    score = json.loads((project.root / "ship/card.json").read_text())["scores"]["success_rate"]
    assert list(score.values()) == pytest.approx(
        [successes / 10, *binomtest(successes, 10).proportion_ci(method="wilson")]
    )
    worst = json.loads(project.run("errors", "best", "--json").stdout)["worst"]
    assert [row["is_success"] for row in worst] == [row["reward"] > 20 for row in worst]
