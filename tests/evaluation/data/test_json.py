"""JSON, gzipped tables and saved datasets, which serve every framework."""

import gzip
import json

import keras
import numpy as np
import pytest

from orchestrator.core import limits
from orchestrator.core.errors import JobError
from tests.evaluation.data.test_sources import TABLE, near, save_weighted_sum
from tests.support.inprocess import Scorer

LINES = TABLE.to_json(orient="records", lines=True, double_precision=15)
FILES = {
    "valid.jsonl": LINES.encode(),
    "windows.jsonl": ("\n" + LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES.rstrip().encode(),
    "list.json": TABLE.to_json(orient="records", indent=2).encode(),
    "unnamed.txt": LINES.encode(),
    "valid.jsonl.gz": gzip.compress(LINES.encode()),
    "valid.csv.gz": gzip.compress(TABLE.to_csv(index=False).encode()),
}


def score(folder, name, content):
    save_weighted_sum(folder)
    (folder / name).write_bytes(content)
    return Scorer(folder, data=name, label="price", metrics=["mae"])("m.keras")


@pytest.mark.parametrize("name", FILES)
def test_each_form_of_a_table_gives_the_same_score(tmp_path, name):
    assert score(tmp_path, name, FILES[name]) == near({"mae": 1})


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"a": 1, "b": ', "line 4 is not valid JSON"),
        ('{"a": NaN}', "line 4 has NaN"),
        ("[1, 2]", "line 4 is not an object"),
        ('{"a": "one", "b": 1, "c": 1, "d": 1, "price": 1}', r"line 4: Column\(/a\) changed from number to string"),
        ('{"a": 1, "b": 1, "c": 1, "d": 1}', "line 4"),
    ],
)
def test_a_bad_line_is_named_by_its_place_in_the_file(tmp_path, line, problem):
    first, second, *rest = LINES.splitlines()
    with pytest.raises(JobError, match=f"valid.jsonl.*{problem}"):
        score(tmp_path, "valid.jsonl", "\n".join([first, "", second, line, *rest]).encode())


@pytest.mark.parametrize("name", ["valid.jsonl.gz", "valid.csv.gz"])
def test_a_gzipped_file_that_is_cut_short_is_refused(tmp_path, name):
    with pytest.raises(JobError, match=name):
        score(tmp_path, name, FILES[name][:-40])


def test_json_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JSON_CHARACTERS", 100)
    with pytest.raises(JobError, match="save it as Parquet"):
        score(tmp_path, "valid.jsonl.gz", FILES["valid.jsonl.gz"])


def test_a_text_that_looks_like_a_date_stays_as_it_was_written(tmp_path):
    days = ["2021-03-05", "1999-12-31"]
    day = keras.Input((1,), dtype="string", name="day")
    keras.Model(day, keras.layers.StringLookup(vocabulary=days)(day)).save(tmp_path / "m.keras")
    (tmp_path / "days.json").write_text(json.dumps([{"day": each} for each in days]))
    outputs = Scorer(tmp_path, data="days.json", predictions=True).outputs("m.keras")
    assert np.ravel(outputs).tolist() == [1, 2]
