"""A whole project that the first release scored, with its state directory. `0001/write_project.py` wrote it."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import orchestrator
from tests.release.projects import stored_files, stored_rows, unpack, view_columns

pytestmark = pytest.mark.slow


CORRECTED = "SELECT DISTINCT job FROM all_results GROUP BY job HAVING count(DISTINCT job_version) > 1"


@pytest.fixture
def released(project):
    return unpack("0001", project)


def test_it_opens_whole_and_only_wrong_scores_leave_the_ranking(released):
    columns = view_columns(released)
    rows, files = stored_rows(released, columns), stored_files(released)
    scores = (
        "SELECT job, evaluation_id, metric, value, step FROM results WHERE job NOT IN ('agent', 'labels', 'tagger')"
    )
    right = released.rows(scores)
    assert rows["evaluations"].total() == 23
    released.once()
    assert view_columns(released).items() >= columns.items()
    now = stored_rows(released, columns)
    assert all(now[view] >= rows[view] for view in ("all_results", "all_episodes", "episodes"))
    assert sorted(released.rows(scores)) == sorted(right)
    assert released.column(CORRECTED) == ["labels", "tagger"]
    assert "unchecked" not in released.run("status").stdout
    assert stored_files(released).items() >= files.items()
    assert {Path(path) for path in released.column("SELECT path FROM best UNION SELECT path FROM artifacts")} <= {
        *stored_files(released)
    }
    assert (released.state / "best/runs/plain/plain/best.keras").exists()
    dump = orchestrator.open_dump(min(rows["variables"])[0], config=released.root / "orchestrator.toml")
    assert np.shape(dump.get_tensors("out", 0, "DebugIdentity")) == (1, 32, 3)


def test_it_can_be_read_before_the_first_start_and_stays_untouched(released):
    before = (released.state / "results.db").read_bytes()
    assert [job["done"] for job in released.status()["jobs"]] == [3, 3, 3, 3, 3, 1, 1, 3, 3]
    assert json.loads(released.run("query", "SELECT count(*) AS n FROM best", "--format", "json").stdout) == [{"n": 3}]
    for command in (["board"], ["logs"], ["report"], ["plot", "loss"], ["compare", "runs/labels@2", "runs/labels@4"]):
        assert released.run(*command).stdout
    assert (released.state / "results.db").read_bytes() == before


def test_a_step_that_was_misread_is_corrected(released):
    released.once()
    assert released.rows("SELECT DISTINCT checkpoint, step FROM episodes") == [("iter_40_seed_1.weights.h5", 40)]


def test_wrong_scores_give_way_to_corrected_ones_and_right_ones_stay(released):
    scores = "SELECT job, checkpoint, metric, value FROM {} WHERE job IN ('plain', 'labels') OR job LIKE 'tagger%'"
    before = released.rows(scores.format("results"))
    for run in ("plain", "labels", "tagger"):
        shutil.move(released.root / "later" / run / "4.keras", released.root / "runs" / run)
    assert "corrected  tagger" in released.once().stdout
    now = released.rows(scores.format("results"))
    assert set(before) <= set(released.rows(scores.format("all_results")))
    assert {row for row in before if row[0] not in ("tagger", "labels")} <= set(now)
    assert released.column(CORRECTED) == ["labels", "tagger"]

    data = np.load(released.root / "labels.npz")
    expected = {
        ("labels", path.name, "BinaryAccuracy"): (
            (keras.models.load_model(path)(data["x"]).numpy() > 0) == data["y"]
        ).mean()
        for path in (released.root / "runs/labels").iterdir()
    }
    # The tagger is right wherever it is not masked. Its first checkpoint lives on only as a kept copy.
    expected |= {("tagger", f"{epoch}.keras", "accuracy"): 1 for epoch in (1, 2, 3, 4)}
    assert {row[:3]: row[3] for row in now if row[0] in ("tagger", "labels")} == pytest.approx(expected)
    assert released.rows("SELECT value FROM best WHERE job = 'tagger'") == [(1,)]
    assert "tagger: task: multiclass, 3 classes on axis 2" in released.run("status").stdout

    count = released.column("SELECT count(*) FROM all_results")
    released.once()
    assert released.column("SELECT count(*) FROM all_results") == count
    assert sorted(released.rows(scores.format("results"))) == sorted(now)


def test_a_metric_that_is_added_with_the_upgrade_hides_no_score(released):
    scores = "SELECT evaluation_id, metric, value FROM results WHERE job = 'plain' ORDER BY 1, 2"
    before, text = released.rows(scores), (released.root / "orchestrator.toml").read_text()
    shutil.rmtree(released.root / "runs/plain")
    start, job = text.split("[jobs.plain]")
    released.config(f"{start}[jobs.plain]" + job.replace("metrics = [", 'metrics = ["mcc", ', 1))
    released.once()
    assert {*before} < {*released.rows(scores)}
    assert released.status()["set_aside"] == []
