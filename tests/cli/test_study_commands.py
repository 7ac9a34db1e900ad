"""Studies of several seeds, and jobs that record their own examples, on checkpoints that need no framework."""

import io
import json
import re
from base64 import b64decode

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import orchestrator
from orchestrator.board.screen import Screen
from orchestrator.config.document import locate_state
from tests.support.project import Project

pytestmark = pytest.mark.slow
BEST = 'best = { metric = "score", mode = "max" }'
# The best checkpoint is a lucky seed of a setting that is not the best.
SCORES = {"steady": [0.80, 0.81, 0.82], "lucky": [0.95, 0.60, 0.65], "[b]<i>poor": [0.30, 0.31, 0.29]}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("study") / "project") as project:
        project.toy_config(BEST, watch="runs/*")
        for name, scores in SCORES.items():
            for seed, score in enumerate(scores):
                run = f"runs/{name}_seed{seed}"
                project.save(10, score - 0.1, run=run)
                if run != "runs/lucky_seed2":
                    project.save(20, score, run=run)
        project.save(10, 0.65, run="runs/lucky_seed2")
        project.save(10, float("nan"), run="runs/steady_seed3")
        project.once()
        yield project


def test_settings_are_ranked_by_their_mean_with_scipys_intervals(study):
    expected = [
        (
            rank,
            f"runs/{name}",
            3,
            np.mean(each),
            np.std(each, ddof=1),
            *stats.ttest_1samp(each, 0).confidence_interval(),
        )
        for rank, (name, each) in enumerate(SCORES.items(), start=1)
    ]
    columns = "rank, setting, runs, mean, std, low, high"
    stored = study.rows(f"SELECT {columns} FROM settings")
    assert stored == [pytest.approx(row) for row in expected]
    assert study.column("SELECT tied FROM settings") == [1, 1, 0]
    printed = json.loads(study.run("leaderboard", "--settings", "--json").stdout)
    assert [tuple(map(row.get, columns.split(", "))) for row in printed] == stored
    assert study.column("SELECT count(*) FROM setting_runs WHERE setting = 'runs/steady'") == [4]


def test_the_verdicts_keep_the_checkpoint_and_the_setting_apart(study, tmp_path):
    text = study.run("leaderboard").stdout
    assert "Which setting is better? runs/steady has the best mean. The seeds cannot tell it from runs/lucky." in text
    assert "Which checkpoint to ship? runs/lucky_seed0 is first." in text
    assert "runs/steady_seed3 diverged, and has no score" in text
    assert "runs/lucky_seed2 is unfinished or stopped early, at step 10 of 20" in text
    assert json.loads(study.run("leaderboard", "--json").stdout)[0]["run"] == "runs/lucky_seed0"
    assert "training's luck" in study.run("compare", "best", "runs/lucky_seed1@best").stdout
    assert "the seeds cannot tell" in study.run("compare", "best", "runs/steady_seed1@best").stdout
    study.run("export", "best", "-o", tmp_path / "ship")
    card = json.loads((tmp_path / "ship/card.json").read_text())
    assert (card["leaderboard"]["rank"], card["setting"]["rank"], card["setting"]["name"]) == (1, 2, "runs/lucky")


def test_compare_tests_two_settings_as_welch_does(study):
    (row,) = json.loads(study.run("compare", "best", "runs/steady", "--settings", "--json").stdout)["metrics"]
    test = stats.ttest_ind(SCORES["lucky"], SCORES["steady"], equal_var=False)
    found = (row["p"], row["interval"]["low"], row["interval"]["high"])
    assert (found, row["verdict"]) == (pytest.approx((test.pvalue, *test.confidence_interval())), "tied")
    assert "A is better" in study.run("compare", "runs/steady_seed0", "runs/[b]<i>poor", "--settings").stdout
    study.run("compare", "best", "runs/steady", "--settings", "--max-drop", 0.01, status=1)
    assert "has no score" in study.run("compare", "runs/steady", "best", "--settings", "--max-drop", 9, status=1).stderr
    assert "both of the setting" in study.run("compare", "best", "runs/lucky", "--settings", status=1).stderr


def test_the_plot_the_report_and_the_board_show_settings_as_text(study, tmp_path):
    assert "runs/[b]<i>poor (3 runs)  last 0.3" in study.run("plot", "score", "--settings").stdout
    study.run("plot", "score", "--settings", "-o", tmp_path / "bands.svg")
    assert (tmp_path / "bands.svg").read_text().count("fill-opacity: 0.16") == 3
    study.run("report", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert ("<i>poor" in page, "runs/steady_seed3 diverged" in page, "fill-opacity: 0.16" in page) == (
        False,
        True,
        True,
    )
    screen = Screen(locate_state(study.root / "orchestrator.toml", None), print)
    frames = []
    for key in "ob":
        screen.press(key)
        frames.append("\n".join(line.plain for line in screen.frame(120, 30)))
    assert ("3 of 3 settings" in frames[0], "[b]<i>poor" in frames[0], "7 of 10 runs" in frames[1]) == (True,) * 3


def test_query_has_aggregates_that_equal_numpys(study):
    values = study.column("SELECT value FROM results WHERE NOT is_nan")
    sql = "SELECT stdev(value), median(value), percentile(value, 90), stdev(NULL), median(NULL) FROM results"
    (row,) = json.loads(study.run("query", sql, "--format", "json").stdout)
    expected = [np.std(values, ddof=1), np.median(values), np.percentile(values, 90), None, None]
    assert list(row.values()) == pytest.approx(expected)
    beside_infinity = "WITH t(x) AS (VALUES (1), (2), (1e999)) SELECT median(x) AS m FROM t"
    assert json.loads(study.run("query", beside_infinity, "--format", "json").stdout) == [{"m": 2}]
    assert "take numbers" in study.run("query", "SELECT median(run) FROM results", status=2).stderr


def test_the_views_follow_an_edit_of_the_key_and_a_forgotten_run(project):
    project.toy_config(BEST, watch="runs/*")
    for fold in range(3):
        project.save(1, fold, run=f"runs/{fold}")
        project.write(f"runs/{fold}/params.json", json.dumps({"lr": 0.1, "fold": fold}))
    project.once()
    assert project.rows("SELECT runs, low, tied FROM settings") == [(1, None, None)] * 3
    assert "training's own luck is unmeasured" in project.run("leaderboard").stdout
    project.toy_config(f'{BEST}\nsetting = ["lr"]', watch="runs/*")
    project.once()
    assert project.rows("SELECT setting, runs, mean FROM settings") == [("lr=0.1", 3, 1)]
    project.run("forget", "runs/2", "--yes")
    assert project.rows("SELECT runs, mean FROM settings") == [(2, 0.5)]


def recording(hits, order=1):
    rows = [(f"q{n}", bool(hit), n / 10 if n % 2 else None) for n, hit in enumerate(hits)][::order]
    calls = "ctx.example(i, hit=hit, rmse=odd, question='<' + i + '>', answer=str(hit))"
    return f"scores['instead'] = None\nfor i, hit, odd in {rows}: {calls}"


def test_a_job_that_records_examples_gets_intervals_ties_errors_and_changes(project):
    before, now = np.arange(40) < 20, np.arange(40) != 3
    project.toy_config('best = { metric = "hit", mode = "max" }', watch="runs/*")
    project.save(1, run="runs/a", do=recording(now))
    project.save(1, run="runs/b", do=recording(before, order=-1))
    project.once()
    wilson = stats.binomtest(39, 40).proportion_ci(method="wilson")
    assert project.rows("SELECT value, low, high FROM leaderboard")[0] == pytest.approx((39 / 40, *wilson))
    assert project.column("SELECT tied FROM leaderboard") == [1, 0]
    worst = json.loads(project.run("errors", "best", "--json").stdout)["worst"][0]
    assert worst == {"id": "q3", "hit": 0, "rmse": 0.3, "question": "<q3>", "answer": "False"}
    changes = json.loads(project.run("compare", "best", "runs/b@1", "--examples", "--json").stdout)["examples"]
    assert (changes["fixed"], changes["broken"]) == (20, 1)
    assert changes["broken_examples"] == [worst | {"hit in B": 1, "rmse in B": 0.3, "answer in B": "True"}]
    project.run("export", "best", "-o", "ship")
    odd = np.arange(1, 40, 2) / 10
    score = json.loads((project.root / "ship/card.json").read_text())["scores"]["rmse"]
    assert list(score.values()) == pytest.approx([odd.mean(), *stats.ttest_1samp(odd, 0).confidence_interval()])
    assert orchestrator.examples("best", config=project.root / "orchestrator.toml")["hit"].sum() == 39


def test_an_unfit_example_fails_with_its_reason(project):
    project.toy_config("retries = 0")
    project.save(1, do="ctx.example(1, a=1); ctx.example(1, a=0)")
    project.save(2, do="ctx.example(1, a=[1, 2])")
    project.save(3, do="ctx.example(1, a=1); ctx.example(2, a='n/a')")
    project.save(4, do="ctx.example(0.5, a=1)")
    project.once(status=1)
    reasons = project.column("SELECT reason FROM evaluations ORDER BY step")
    expected = ["recorded twice", "must be one number", "text in others", "whole number or a text"]
    assert [words in reason for words, reason in zip(expected, reasons, strict=True)] == [True] * 4


def test_the_report_plays_gifs_and_shrinks_large_ones(project):
    for name, side, count in (("small", 8, 3), ("large", 256, 70)):
        first, *rest = map(Image.fromarray, np.random.default_rng(0).integers(0, 256, (count, side, side), "uint8"))
        first.save(project.root / f"{name}.gif", save_all=True, append_images=rest)
    project.toy_config()
    project.save(1, do="import shutil\nfor name in ('small', 'large'): shutil.copy(name + '.gif', ctx.artifacts)")
    project.once()
    project.run("report", "-o", "report.html")
    shown = re.findall(r'data:image/gif;base64,([^"]+)', (project.root / "report.html").read_text())
    assert [Image.open(io.BytesIO(b64decode(each))).n_frames for each in shown] == [35, 3]
