"""Memory, time and disk that stay in proportion to the job."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from orchestrator.core.errors import OrchestratorError
from orchestrator.evaluation.data.files import csv_files
from orchestrator.evaluation.kinds.command import last_json_object
from orchestrator.evaluation.scores import Scores
from orchestrator.store.connection.writer import Database
from orchestrator.store.write.examples import drop_oldest_records
from tests.support.inprocess import Scorer

RANDOM = np.random.default_rng(0)


def save(folder, shape, *layers):
    model = keras.Sequential([keras.Input(shape), *layers])
    model.save(folder / "m.keras")
    return model


def test_batches_are_sized_by_their_outputs_unless_the_job_sizes_them(tmp_path, monkeypatch):
    sizes, add = [], Scores.add
    monkeypatch.setattr(Scores, "add", lambda self, batch, *rest: sizes.append(batch.size) or add(self, batch, *rest))
    model = save(tmp_path, (50,), keras.layers.Embedding(4000, 2), keras.layers.Dense(4000))
    tokens = RANDOM.integers(4000, size=(70, 50))
    logits = model.predict(tokens, verbose=0)
    loss = float(np.mean(keras.losses.sparse_categorical_crossentropy(tokens, logits, from_logits=True)))
    for keys in ({}, {"batch_size": 64}):
        score = Scorer(tmp_path, arrays={"x": tokens, "y": tokens}, metrics=["cross_entropy"], logits=True, **keys)
        assert score("m.keras")["cross_entropy"] == pytest.approx(loss, rel=1e-5)
    assert sizes == [32, 32, 6, 64, 6]


@pytest.mark.parametrize(
    "options",
    [{}, {"sep": ";", "encoding": "utf-16"}, {"lineterminator": "\r\n", "encoding": "utf-8-sig", "quoting": 1}],
)
def test_a_plain_csv_is_not_read_cell_by_cell_and_gives_pandas_values(tmp_path, monkeypatch, options):
    monkeypatch.setattr(csv_files.CsvTable, "_rows", None)
    monkeypatch.setattr("orchestrator.evaluation.data.files.csv_arrow._BLOCK_BYTES", 20_000)
    table = pd.DataFrame(RANDOM.normal(size=(3000, 3)), columns=["a", "b", "y"])
    table["note"] = ["\ntwo\nlines, é", "plain"] * 1500
    table.to_csv(tmp_path / "data.csv", index=False, **options)
    model = save(tmp_path, (2,), keras.layers.Dense(1))
    errors = np.abs(model.predict(table[["a", "b"]].to_numpy(), verbose=0)[:, 0] - table["y"])
    score = Scorer(tmp_path, data="data.csv", metrics=["mae"], features=["a", "b"])
    assert score("m.keras")["mae"] == pytest.approx(errors.mean(), rel=1e-5)
    assert list(score.result.records["default"].columns) == ["note", ":label"]


@pytest.mark.parametrize("side", [10_000, 20_000])
def test_an_image_that_is_too_large_is_refused_by_name(tmp_path, side):
    (tmp_path / "data/cats").mkdir(parents=True)
    Image.new("1", (side, side)).save(tmp_path / "data/cats/huge.png")
    with pytest.raises(OrchestratorError, match=r"huge\.png is over the limit of 80,000,000 pixels"):
        Scorer(tmp_path, data="data", metrics=["accuracy"], image_size=[4, 4])


@pytest.mark.parametrize("length", range(230, 260))
def test_a_commands_last_object_is_found_wherever_its_parts_fall(length):
    last = {"note": "x" * length, "low": float("-inf"), "text": "é😀" * 200, "score": 1.25e-3}
    noise = '{"row": 1, "correct": True}\n' * 50
    assert last_json_object(f'{noise}{{"score": 9}}\n{json.dumps(last)}\n{noise}') == last
    assert last_json_object(f'{{"score": 9}}\n{json.dumps(last)[:-1]}') is None


def test_the_oldest_outcomes_go_once_the_database_is_over_its_bound_but_not_the_bests(project):
    project.toy_config('best = { metric = "reward_mean", keep = 1 }')
    for step in range(1, 7):
        project.save(step, do=f"[ctx.episode(seed / 7 - {step}, 1, seed=seed) for seed in range(500)]")
    project.once()
    (each,) = set(project.column("SELECT sum(length(packed)) FROM _outcomes GROUP BY evaluation_id"))
    db = Database(project.state / "results.db", print)
    drop_oldest_records(db, 3 * each)
    db.close()
    assert project.column("SELECT DISTINCT evaluation_id FROM _outcomes ORDER BY 1") == [1, 5, 6]
    assert len(project.rows("SELECT 1 FROM results WHERE metric = 'reward_mean'")) == 6
