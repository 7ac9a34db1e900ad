"""Whatever commands run, and wherever they are killed, other people's files stay and every winner can be shipped."""

import hashlib
import json
import os
import random
from pathlib import Path

import pytest

from tests.support.killing import run_killed
from tests.support.project import wait_for

RUNS = ("runs/a", "runs/b")
# Under the names that we use, as an `out` folder may well have them.
USUAL_PLACES = (
    "scratch/notes.txt",
    "scratch/tea/cup.txt",
    "pins/board/list.txt",
    "kept/1/mine.txt",
    "kept/999/model.bin",
    "artifacts/2/mine.txt",
    "artifacts/model.onnx",
    "best/notes.txt",
    "signals/runs/a/mine.json",
    "tensorboard/first/events.out.tfevents.1",
    "tensorboard/runs/a/toy/default/events.out.tfevents.1700000000.host.1.v2",
    "set-aside/old/artifacts/3/mine.txt",
)
SCORING = "scores.clear(); scores['accuracy'] = {}; (ctx.artifacts / 'outputs').write_text('ours')"


class History:
    def __init__(self, project, seed):
        self.project, self.chance = project, random.Random(seed)
        self.foreign, self.step = {}, 0
        project.state = project.root / "out"
        self.configure()
        for name in USUAL_PLACES:
            self.plant(project.state / name)

    def configure(self, keys=""):
        self.project.toy_config(keys, settings='state_dir = "out"', watch="runs/*")

    def plant(self, path):
        if not os.path.lexists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"the user's {self.chance.random()}")
            self.foreign[path] = path.read_bytes()

    def plant_anywhere(self):
        folders = sorted(Path(parent) for parent, _, _ in os.walk(self.project.root) if ".orch-" not in parent)
        ours = [folder for folder in folders if not folder.is_relative_to(self.project.root / "runs")]
        for folder in self.chance.sample(ours, 4):
            self.plant(folder / self.chance.choice(["notes.txt", "outputs", "report.html", "7/card.json"]))

    def edit_an_output(self):
        outputs = [*self.project.root.glob("ship*/*.safetensors"), *self.project.root.glob("*.html")]
        outputs += self.project.state.glob("artifacts/*/outputs")
        if outputs:
            path = self.chance.choice(sorted(outputs))
            path.write_bytes(path.read_bytes() + b" and a word of the user's")
            self.foreign[path] = path.read_bytes()

    def train(self):
        for run in RUNS:
            self.step += 1
            self.project.save(self.step, run=run, do=SCORING.format(self.chance.random()))

    def rotate(self):
        """The trainer keeps only what has yet to be scored."""
        for run, name in self.project.rows("SELECT run, checkpoint FROM results"):
            (self.project.root / run / name).unlink(missing_ok=True)

    def command(self):
        ship = f"ship{self.chance.randrange(2)}"
        return self.chance.choice(
            [
                *[["start", "--once"]] * 4,
                *[["export", "best", "-o", ship]] * 2,
                ["prune", "--yes"],
                ["report", "-o", self.chance.choice(["report.html", "out/report.html"])],
                ["forget", self.chance.choice(RUNS), "--yes"],
            ]
        )

    def act(self):
        for deed in (self.plant_anywhere, self.edit_an_output, self.train, self.rotate):
            if self.chance.random() < 0.5:
                deed()
        command = self.command()
        self.configure(self.chance.choice(["", "", "", "params = { edited = true }"]))
        is_to_be_killed = self.chance.random() < 0.6
        change = self.chance.randrange(1, 60 if command[0] == "start" else 14) if is_to_be_killed else 0
        if run_killed(self.project, change, *command) and command[0] == "forget":
            self.project.run(*command, status=None)
        wait_for(lambda: not self.project.processes())

    def check_files(self):
        assert {path: path.exists() and path.read_bytes() for path in self.foreign} == self.foreign
        for card in (path for path in self.project.root.glob("ship*/card.json") if path not in self.foreign):
            for name, entry in json.loads(card.read_text())["files"].items():
                is_whole = hashlib.sha256((card.parent / name).read_bytes()).hexdigest() == entry["sha256"]
                assert is_whole or card.parent / name in self.foreign


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", 2))))
def test_foreign_files_stay_and_winners_can_be_shipped(project, seed):
    history = History(project, seed)
    history.train()
    project.once()
    for _ in range(14):
        history.act()
        history.check_files()
    history.configure()
    history.train()
    project.once()
    history.rotate()
    winners = project.rows("SELECT evaluation_id, value FROM leaderboard")
    assert len(winners) == len(RUNS)
    for evaluation_id, value in winners:
        project.run("export", evaluation_id, "-o", f"final/{evaluation_id}")
        (shipped,) = (project.root / f"final/{evaluation_id}").glob("*.safetensors")
        assert SCORING.format(value).encode() in shipped.read_bytes()
    history.check_files()
