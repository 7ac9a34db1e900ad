"""After an upgrade, two checkpoints of each job show whether its older scores stand."""

import sqlite3
from contextlib import closing

import pytest

# The file `scale` stands for what an upgrade changes: it is no part of the job's version.
SCORING = (
    "open('calls', 'a').write(f'{{ctx.step}} '); "
    "scores['instead'] = dict(accuracy={} * float(open('scale').read()), seconds=time.time_ns() % 997)"
)
ROWS = "SELECT id, step, state FROM evaluations"
SCORES = "SELECT step, value FROM {} WHERE metric = 'accuracy' ORDER BY 1, 2"


def upgrade(project, scale, *, keys="", gone=()):
    project.write("scale", "1")
    project.toy_config(keys)
    paths = {step: project.save(step, do=SCORING.format(value)) for step, value in {1: 1, 2: 4, 3: 2, 4: 3}.items()}
    project.once()
    with closing(sqlite3.connect(project.state / "results.db", isolation_level=None)) as database:
        database.execute("UPDATE _evaluations SET is_unchecked = 1")
    for step in gone:
        paths[step].unlink()
    project.write("scale", str(scale))
    project.write("calls", "")


def calls(project):
    return list(dict.fromkeys(map(int, (project.root / "calls").read_text().split())))


@pytest.mark.parametrize("keys", ["", "max_evaluations = 4"])
def test_scores_that_agree_stand_and_no_row_is_added(project, keys):
    upgrade(project, 1.00001, keys=keys, gone=[2, 4])
    rows, scores = project.rows(ROWS), project.rows(SCORES.format("all_results"))
    assert "unchecked" in project.run("leaderboard").stdout
    project.once()
    # The best lives on as a kept copy, and the third is the newest that is left.
    assert calls(project) == [2, 3]
    assert (project.rows(ROWS), project.rows(SCORES.format("all_results"))) == (rows, scores)
    assert (project.job()["notes"], project.pins()) == ([], [])
    project.write("calls", "")
    project.once()
    assert calls(project) == []


def test_scores_that_differ_leave_the_ranking_before_a_new_one_joins_them(project):
    upgrade(project, 10, gone=[1, 2])
    project.save(5, do=SCORING.format(5))
    assert "corrected" in project.once().stdout
    assert project.rows(SCORES.format("results")) == [(2, 40), (3, 20), (4, 30), (5, 50)]
    assert {(1, 1), (2, 4)} < set(project.rows(SCORES.format("all_results")))
    assert project.column("SELECT count(*) FROM all_results WHERE step = 5 AND metric = 'accuracy'") == [1]
    assert "scored it differently" in project.job()["notes"][0]


def test_where_none_survives_they_stay_and_are_called_unchecked(project):
    upgrade(project, 10, keys="best = false", gone=[1, 2, 3, 4])
    project.save(5, do=SCORING.format(5))
    for _ in range(2):
        project.once()
    assert project.rows(SCORES.format("results")) == [(1, 1), (2, 4), (3, 2), (4, 3), (5, 50)]
    assert all("unchecked" in project.run(command).stdout for command in ("status", "leaderboard"))


def test_a_recheck_that_fails_adds_no_row_and_is_tried_at_the_next_start(project):
    upgrade(project, "not a number", keys="retries = 0")
    rows = project.rows(ROWS)
    assert "unchecked  toy" in project.once().stdout
    assert (project.rows(ROWS), "unchecked" in project.job()["notes"][0]) == (rows, True)
    project.write("scale", "1")
    project.once()
    assert (project.rows(ROWS), project.job()["notes"]) == (rows, [])
