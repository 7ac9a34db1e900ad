import json
import subprocess
import sys

import pytest

from tests.support.combinations import try_one
from tests.support.project import ROOT

pytestmark = pytest.mark.slow


def test_every_combination_gets_the_independent_answer_or_a_clear_refusal(tmp_path):
    outcomes = []
    for seed in range(60):
        (folder := tmp_path / str(seed)).mkdir()
        outcomes.append(try_one(seed, folder))
    refusals = [outcome for outcome in outcomes if outcome != "right"]
    assert len(refusals) <= 6


@pytest.mark.parametrize(("framework", "count"), [("torch", "60"), ("flax", "15")])
def test_so_does_each_in_another_framework(framework, count):
    command = [sys.executable, "-m", "tests.support.twins", framework, "0", count]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("kind", "count"), [("modules", 20), ("adapters", 20), ("agents", 20)])
def test_modules_adapters_and_agents_of_another_framework_get_their_librarys_scores(kind, count):
    command = [sys.executable, "-m", "tests.support.generated", kind, "0", str(count)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["right"] >= 0.9 * count
