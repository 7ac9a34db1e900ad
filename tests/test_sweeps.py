"""From a sweep to a checkpoint that can be shipped, with real models."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as sk
from sklearn.datasets import load_digits

import orchestrator
from orchestrator.board.screen import Screen
from orchestrator.config.document import locate_state
from tests.support.project import Project

pytestmark = pytest.mark.slow
NAMES = ["zero", "[red]one", "<i>two</i>", *"345678", "nine"]
CONFIG = f"""
[jobs.valid]
watch = ["runs/*"]
subfolders = ["checkpoints"]
data = "valid.npz"
metrics = ["accuracy", "f1"]
classes = {json.dumps(NAMES)}
id = "name"
"""
TUNER = """
import keras, keras_tuner, numpy as np

def build(hp):
    hidden = keras.layers.Dense(hp.Choice("width", [4, 16]), hp.Choice("activation", ["relu", "tanh"]))
    model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model

def relu_only():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(1)])

if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(200, 4))
    np.savez("valid.npz", x=x[150:], y=(y := np.sin(x).sum(1, keepdims=True))[150:])
    search = keras_tuner.GridSearch(build, "val_loss", directory="tuning", project_name="sine")
    search.search(x[:150], y[:150], epochs=2, validation_data=(x[150:], y[150:]), verbose=0)
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Three runs on the digits. The first 20 validation labels are wrong."""
    digits, random = load_digits(), np.random.default_rng(0)
    order = random.permutation(len(digits.target))
    x, y = digits.images[order] / 16, digits.target[order]
    labels = y[1000:1500].copy()
    labels[:20] = (labels[:20] + random.integers(1, 10, 20)) % 10
    valid = {"x": x[1000:1500], "y": labels, "name": np.array([f"<d{n}>" for n in range(500)])}
    valid |= {"plan": np.where(np.arange(500) % 50, "free", "pro"), "writer": np.arange(500) // 10}
    with Project(tmp_path_factory.mktemp("sweep") / "project") as project:
        np.savez(project.root / "valid.npz", **valid)
        np.savez(project.root / "test.npz", x=x[1500:], y=y[1500:])
        project.valid, project.guesses = valid, {}
        for run, rate in (("good", 0.02), ("also", 0.021), ("poor", 0.0001)):
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((8, 8)), keras.layers.Flatten(), keras.layers.Dense(10, "softmax")])
            model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
            project.write(f"runs/{run}/hparams.yaml", f"optimiser: {{lr: {rate:.0e}}}\nnote: '<script>{run}'\nsame: 1")
            (project.root / f"runs/{run}/checkpoints").mkdir()
            for name in (*(f"checkpoints/epoch-{epoch}.keras" for epoch in range(1, 6)), "final.keras"):
                model.fit(x[:1000], y[:1000], batch_size=50, verbose=0)
                model.save(project.root / f"runs/{run}/{name}")
                project.guesses[f"runs/{run}", name] = np.argmax(model(valid["x"]), 1)
        project.config(CONFIG)
        project.once()
        yield project


@pytest.fixture
def own_sweep(sweep, project):
    shutil.copytree(sweep.root, project.root, dirs_exist_ok=True, symlinks=True)
    project.valid, project.guesses = sweep.valid, sweep.guesses
    return project


def winner(sweep):
    first = json.loads(sweep.run("leaderboard", "--json").stdout)[0]
    return first, sweep.guesses[first["run"], first["checkpoint"]]


def test_the_leaderboard_ranks_runs_without_best(sweep):
    rows = json.loads(sweep.run("leaderboard", "--json").stdout)
    for row in rows:
        right = max((guess == sweep.valid["y"]).sum() for (run, _), guess in sweep.guesses.items() if run == row["run"])
        expected = binomtest(right, 500).proportion_ci(method="wilson")
        assert (row["value"], row["low"], row["high"]) == pytest.approx((right / 500, *expected))
    assert [(row["rank"], row["tied"]) for row in rows] == [(1, True), (2, True), (3, False)]
    assert (rows[2]["run"], rows[2]["hyperparameters"]) == (
        "runs/poor",
        {"optimiser.lr": 0.0001, "note": "<script>poor"},
    )
    assert 0 < rows[0]["optimism"] < 0.02
    columns = "run, evaluation_id, value, low, high, tied, optimism"
    assert sweep.rows(f"SELECT {columns} FROM leaderboard") == [
        tuple(map(row.get, columns.split(", "))) for row in rows
    ]
    assert sweep.rows("SELECT value FROM hyperparameters WHERE run = 'runs/good' ORDER BY name") == [
        ("<script>good",),
        (0.02,),
        (1,),
    ]
    assert sweep.column("SELECT DISTINCT checkpoint FROM latest") == ["final.keras"]


def test_planted_wrong_labels_top_the_suspects_and_the_classes_are_scikit_learns(sweep):
    (first, guess), y = winner(sweep), sweep.valid["y"]
    found = json.loads(sweep.run("errors", "best", "--json").stdout)
    assert len({row["id"] for row in found["suspects"][:20]} & set(sweep.valid["name"][:20])) >= 17
    assert len(found["suspects"]) < 25 < 35 < (guess != y).sum()
    assert {row["id"] for row in found["suspects"]} <= set(sweep.valid["name"][guess != y])
    stored = sweep.rows(
        "SELECT precision, recall, f1, examples FROM classes WHERE evaluation_id = ?", first["evaluation_id"]
    )
    assert np.transpose(stored) == pytest.approx(np.array(sk.precision_recall_fscore_support(y, guess)))
    pairs = sweep.rows(
        "SELECT label, predicted, examples FROM confusion WHERE evaluation_id = ?", first["evaluation_id"]
    )
    assert set(pairs) == {(NAMES[a], NAMES[b], n) for (a, b), n in np.ndenumerate(sk.confusion_matrix(y, guess)) if n}
    columns = orchestrator.examples("best", config=sweep.root / "orchestrator.toml")
    assert (list(columns["id"]), list(columns["prediction"])) == (list(sweep.valid["name"]), [NAMES[n] for n in guess])


def test_compare_counts_what_was_fixed_and_broken_and_is_a_gate(sweep):
    now, before = (
        sweep.guesses["runs/good", name] == sweep.valid["y"] for name in ("final.keras", "checkpoints/epoch-1.keras")
    )
    changes = json.loads(sweep.run("compare", "runs/good@latest", "runs/good@20", "--examples", "--json").stdout)[
        "examples"
    ]
    assert {row["id"] for row in changes["broken_examples"]} == set(sweep.valid["name"][before & ~now])
    assert sum(row["fixed"] for row in changes["classes"]) == changes["fixed"] == (now & ~before).sum()
    sweep.run("compare", "best", "runs/poor@best", "--max-drop", 0)
    sweep.run("compare", "runs/good@best", "runs/also@best", "--max-drop", 0.05)
    assert "past --max-drop" in sweep.run("compare", "runs/poor@best", "best", "--max-drop", 0.05, status=1).stderr
    sweep.run("compare", "best", "best", "--max-drop", 0, status=1)


def test_a_slice_that_is_added_later_reaches_checkpoints_that_are_gone(own_sweep):
    project, (first, guess) = own_sweep, winner(own_sweep)
    shutil.rmtree(project.root / "runs")
    ids = project.column("SELECT id FROM evaluations")
    project.config(CONFIG + 'slices = ["plan"]\ngroup = "writer"')
    project.once()
    assert project.column("SELECT DISTINCT evaluation_id FROM slices ORDER BY 1") == sorted(ids)
    stored = "SELECT slice, metric, value, examples FROM slices WHERE evaluation_id = ?"
    for name, metric, value, count in project.rows(stored, first["evaluation_id"]):
        rows = project.valid["plan"] == name.removeprefix("plan=")
        y = project.valid["y"][rows]
        expected = sk.f1_score(y, guess[rows], average="macro") if metric == "f1" else np.mean(y == guess[rows])
        assert (value, count) == pytest.approx((expected, rows.sum()))
    # The wrong labels all lie in two groups.
    assert winner(project)[0]["low"] < first["low"] - 0.02
    assert [row["small"] for row in json.loads(project.run("errors", "best", "--json").stdout)["slices"]] == [
        False,
        True,
    ]
    worst = project.column("SELECT evaluation_id FROM results WHERE metric = 'accuracy' ORDER BY value")[0]
    assert "no whole copy" in project.run("export", worst, "-o", "ship", status=1).stderr
    assert not list(project.root.glob("*ship*"))


def test_export_ships_the_winner_and_scores_it_once_apart_from_the_ranking(own_sweep):
    project, (first, _) = own_sweep, winner(own_sweep)
    results = project.rows("SELECT * FROM results")
    project.run("export", "best", "-o", "ship", "--test", "test.npz")
    card = json.loads((project.root / "ship/card.json").read_text())
    shipped, test = project.root / "ship" / card["checkpoint"], np.load(project.root / "test.npz")
    assert shipped.read_bytes() == (project.root / first["run"] / first["checkpoint"]).read_bytes()
    sums = [
        hashlib.sha256(path.read_bytes()).hexdigest()
        for path in (shipped, *map(project.root.joinpath, ("valid.npz", "test.npz")))
    ]
    assert [card["files"][shipped.name]["sha256"], card["data"]["default"]["sha256"], card["test"]["sha256"]] == sums
    assert card["scores"]["accuracy"] == {key: first[key] for key in ("value", "low", "high")}
    assert (card["step"], card["hyperparameters"]["same"]) == (first["step"], 1)
    accuracy = np.mean(np.argmax(keras.models.load_model(shipped)(test["x"]), 1) == test["y"])
    assert card["test"]["scores"]["f1"]["low"] < card["test"]["scores"]["f1"]["value"]
    assert "scored on test.npz before" in project.run("export", "best", "-o", "ship", "--test", "test.npz").stderr
    assert project.rows("SELECT data, value FROM test_results WHERE metric = 'accuracy'") == [
        ("test.npz", pytest.approx(accuracy))
    ]
    assert project.rows("SELECT * FROM results") == results
    assert json.loads(project.run("eval", shipped, "--data", "test.npz", "--json").stdout)["accuracy"] == pytest.approx(
        accuracy
    )
    assert "not part of an earlier export" in project.run("export", "best", "-o", "runs/good", status=1).stderr


def test_users_text_stays_text_on_the_board_and_in_the_report(sweep):
    page = Path(sweep.run("report").stdout.strip()).read_text()
    assert not any(text in page for text in ("<script>", "<i>two", "<d1", str(sweep.root)))
    assert all(text in page for text in ("&lt;script&gt;good", "&lt;i&gt;two", "id &lt;d", "data:image/png"))
    headings = ["Leaderboard", "Curves", "Score against", "Confusion matrix", "The worst examples", "Resources"]
    assert sorted(headings, key=page.index) == headings
    screen = Screen(locate_state(sweep.root / "orchestrator.toml", None), print)

    def shown(key):
        screen.press(key)
        lines = screen.frame(80, 24)
        assert (len(lines), max(line.cell_len for line in lines)) == (24, 80)
        return "\n".join(line.plain for line in lines)

    assert shown("").index("runs/also") < shown("").index("runs/good") < shown("s").index("runs/poor")
    assert shown("").index(winner(sweep)[0]["run"]) == shown("").index("runs/")
    shown("end"), shown("s"), shown("s")
    assert shown("enter").splitlines()[3].split()[1] == winner(sweep)[0]["run"]
    assert all(text in shown("c") if text == "[red]one" else text in shown("") for text in ("[red]one", "<i>two</i>"))
    assert "accuracy by step · 3 of 3 runs" in shown("o")
    assert "f1 by step" in shown("right")


def test_each_trial_of_a_tuner_is_scored_as_itself(project):
    project.write("tune.py", TUNER)
    assert project.spawn(sys.executable, "tune.py").wait() == 0
    project.run("init")
    config = (project.root / "orchestrator.toml").read_text()
    assert ('watch = "tuning/sine/*"' in config, 'model = "tune.py:build"' in config) == (True, True)
    project.config(config.split("metrics")[0] + 'metrics = ["loss"]')
    assert "differ" not in project.run("check").stderr
    project.once()
    trials = {
        f"tuning/sine/{path.parent.name}": json.loads(path.read_text()) for path in project.root.rglob("trial.json")
    }
    assert len(trials) == 4
    rows = json.loads(project.run("leaderboard", "--json").stdout)
    assert {row["run"]: row["value"] for row in rows} == pytest.approx(
        {run: t["score"] for run, t in trials.items()}, rel=1e-5
    )
    assert all(row["hyperparameters"] == trials[row["run"]]["hyperparameters"]["values"] for row in rows)
    project.config(config.replace(":build", ":relu_only"))
    assert "differ in width, activation" in project.run("check", status=None).stderr


def test_predictions_of_shuffled_data_join_their_examples_and_pair_up(project):
    project.write(
        "own.py",
        """
        import keras, numpy as np

        def load():
            x = np.random.default_rng().permutation(np.arange(1.0, 41))[:, None]
            return x, x

        def build(hyperparameters):
            scaling = keras.layers.Rescaling(hyperparameters["net"]["scale"])
            return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False), scaling])
        """,
    )
    keys = 'model = "own.py:build"\ndata = "own.py:load"\nmetrics = ["mae"]\n'
    keys += 'predictions = true\nhyperparameters = "s.toml"'
    project.config(f'[jobs.j]\nwatch = "runs/*"\n{keys}')
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False), keras.layers.Rescaling(1)])
    model.set_weights([np.ones((1, 1))])
    labels = []
    for scale in (2, 3):
        (run := project.root / f"runs/{scale}").mkdir(parents=True)
        model.save_weights(run / "1.weights.h5")
        if scale == 2:
            assert "no file of hyperparameters" in project.once(status=1).stderr
        project.write(run / "s.toml", f"[net]\nscale = {scale}")
        project.once()
        columns = orchestrator.examples(f"runs/{scale}@1", config=project.root / "orchestrator.toml")
        predictions = np.load(project.column("SELECT path FROM artifacts WHERE run = ?", f"runs/{scale}")[0])
        assert predictions[:, 0] == pytest.approx(scale * columns["label"])
        labels.append(dict(zip(columns["id"], columns["label"], strict=True)))
    assert labels[0] == labels[1]
    assert project.rows("SELECT value, tied FROM leaderboard") == [(20.5, 1), (41, 0)]
    assert (
        json.loads(project.run("compare", "runs/2@1", "runs/3@1", "--json").stdout)["metrics"][0]["verdict"]
        == "A is better"
    )
