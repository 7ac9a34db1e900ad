"""Logs that grow, are written anew, are odd or are too long."""

import json
import math
import random

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from orchestrator.checkpoints.logs.finding import LogPlaces
from orchestrator.checkpoints.logs.reading import read_news
from orchestrator.core import limits

EVENTS = "events.out.tfevents.1.host"


def write_events(path, points):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        writer = RecordWriter(file)
        for step, value in points:
            writer.write(
                Event(step=step, summary={"value": [{"tag": "loss", "simple_value": value}]}).SerializeToString()
            )


class Follower:
    def __init__(self, places):
        self.places, self.bookmarks, self.values = places, {}, {}

    def read(self):
        news = read_news(self.places, self.bookmarks)
        for log in news.logs:
            self.bookmarks[log.key] = log.bookmark
            self.values[log.key] = ([] if log.starts_over else self.values.get(log.key, [])) + log.values
        return news


@pytest.mark.parametrize("name", [EVENTS, "metrics.csv"])
def test_a_log_that_arrives_in_any_pieces_gives_each_value_once(tmp_path, name):
    points = [(step, step / 4) for step in range(60)]
    whole = tmp_path / "whole"
    if name == EVENTS:
        write_events(whole, points)
    else:
        whole.write_text("loss,step\r\n" + "".join(f"{value},{step}\r\n" for step, value in points))
    (run := tmp_path / "run").mkdir()
    follower, content, chance = Follower(LogPlaces(run)), whole.read_bytes(), random.Random(0)
    while content:
        length = chance.randint(1, 40)
        with (run / name).open("ab") as file:
            file.write(content[:length])
        content = content[length:]
        assert not follower.read().problems
    assert [(each.step, each.value) for each in follower.values[name]] == points
    assert follower.read().logs == []


def test_a_table_that_is_written_anew_replaces_its_values(tmp_path):
    follower = Follower(LogPlaces(tmp_path))
    (tmp_path / "metrics.csv").write_text("step,a\n1,5\n")
    follower.read()
    (tmp_path / "metrics.csv").write_text("step,a,b\n1,5,\n2,,7\n")
    follower.read()
    assert follower.values["metrics.csv"] == [("a", 5, 1, None), ("b", 7, 2, None)]


@pytest.mark.parametrize(
    "content",
    [
        b"loss,Epoch\n2.5,0\n",
        b"epoch;loss;val_loss\r\n0;2.5;NA\r\n",
        b'\xef\xbb\xbf"epoch","loss"\n"0","2.5"\n\n',
        b"epoch\t loss\n0\t 2.5\n1\t 2",
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    (tmp_path / "history.csv").write_bytes(content)
    (log,) = read_news(LogPlaces(tmp_path), {}).logs
    assert log.values == [("loss", 2.5, None, 0)]


def test_odd_logs_cost_a_note_and_other_files_not_even_that(project):
    project.toy_config()
    project.save(1)
    write_events(project.root / "run/tb" / EVENTS, [(1, 0.5), (2, math.nan)])
    with (project.root / "run/tb" / EVENTS).open("ab") as file:
        file.write(b"not a record at all")
    project.write("run/trainer_state.json", '{"log_history": [{"loss": 1')
    project.write("run/evaluations.npz", "no archive")
    project.write("run/predictions.csv", "id,epoch,score\n1,2,3\n")
    project.write("run/output.log", "Epoch 1/10\n")
    project.once()
    assert project.rows("SELECT step, value, source FROM trainer_metrics") == [
        (1, 0.5, f"tb/{EVENTS}"),
        (2, None, f"tb/{EVENTS}"),
    ]
    named = sorted(note.partition(" cannot be read as a log")[0] for note in project.job()["notes"])
    assert named == ["run/evaluations.npz", f"run/tb/{EVENTS}", "run/trainer_state.json"]
    assert project.states() == {1: "done"}


def test_a_restart_reads_on_and_a_resumed_trainer_replaces_its_history(project):
    def state(*losses):
        history = [{"step": step, "loss": loss} for step, loss in enumerate(losses)]
        project.write("run/trainer_state.json", json.dumps({"log_history": history}))
        project.once()
        return project.column("SELECT value FROM trainer_metrics")

    project.toy_config()
    assert state(5, 4) == [5, 4]
    assert state(5, 4, 3) == [5, 4, 3]
    assert state(5, 4, 9, 8) == [5, 4, 9, 8]


def test_a_run_that_is_wiped_and_trained_again_loses_its_old_log(project):
    project.toy_config()
    write_events(old := project.root / "run" / EVENTS, [(1, 9), (2, 8)])
    project.once()
    old.unlink()
    project.once()
    assert project.column("SELECT value FROM trainer_metrics") == [9, 8]
    write_events(project.root / "run/events.out.tfevents.2.host", [(1, 5)])
    project.once()
    assert project.column("SELECT value FROM trainer_metrics") == [5]


def test_a_spoilt_row_costs_no_other(tmp_path):
    (tmp_path / "log.csv").write_text(f'epoch,a,b\n0,"oops,1\n1,{"9" * 140_000},1\n2,3,4\n')
    news = read_news(LogPlaces(tmp_path), {})
    assert (news.logs[0].values, list(news.problems)) == ([("a", 3, None, 2), ("b", 4, None, 2)], ["log.csv"])


def test_the_longest_curves_are_thinned_and_the_short_ones_stay_whole(project, monkeypatch):
    monkeypatch.setattr(limits, "LOGGED_VALUES_PER_RUN", 1000)
    project.toy_config()
    rows = [f"{step},{step},{step if step % 1000 == 0 else ''}\n" for step in range(50_000)]
    project.write("run/metrics.csv", "step,loss,val_loss\n" + "".join(rows))
    project.once()
    assert project.column("SELECT step FROM trainer_metrics WHERE metric = 'val_loss'") == list(range(0, 50_000, 1000))
    assert project.column("SELECT value FROM trainer_metrics WHERE metric = 'loss'") == [*range(0, 50_000, 64), 49_999]


@pytest.mark.parametrize("pattern", ["tb/*", "../../tb/*", "tb/**/*tfevents*"])
def test_logs_elsewhere_go_to_the_run_that_they_are_named_after(project, pattern):
    project.toy_config(f'trainer_logs = ["{pattern}"]', watch="runs/*")
    for name in "abc":
        project.save(1, run=f"runs/{name}")
    for value, name in enumerate("ab"):
        write_events(project.root / "tb" / name / EVENTS, [(1, value)])
    project.once()
    assert project.rows("SELECT run, value FROM trainer_metrics ORDER BY run") == [("runs/a", 0), ("runs/b", 1)]


def test_no_log_is_read_if_the_job_says_so(project):
    project.toy_config("trainer_logs = false")
    project.write("run/metrics.csv", "step,loss\n1,2\n")
    project.once()
    assert project.rows("SELECT * FROM trainer_metrics") == []


def test_logged_names_stay_text_and_lose_their_secrets(project):
    project.toy_config()
    project.save(1)
    names = "[red]<script>$x^$,https://user:hunter2secret@host/loss"
    project.write("run/metrics.csv", f"step,{names}\n1,2,3\n2,1,2\n")
    project.once()
    assert "hunter2secret" not in str(project.rows("SELECT * FROM trainer_metrics"))
    assert "trainer's [red]<script>$x^$" in project.run("board").stdout
    project.run("report", "-o", "page.html")
    page = (project.root / "page.html").read_text()
    assert "[red]&lt;script&gt;$x^$" in page
    assert "<script>" not in page
