"""The winner can always be shipped, and whole."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.listing import list_candidates
from tests.support import toy
from tests.support.killing import run_killed
from tests.support.project import COMMAND

BEST = 'best = { metric = "score", mode = "max" }'


def save_accuracies(project, *values):
    return [project.save(step, do=f"scores['instead'] = dict(accuracy={v})") for step, v in enumerate(values, 1)]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(("keys", "kept"), [("", [(1, 2)]), ("best = false", [])])
def test_each_runs_first_is_kept_unless_told_otherwise(project, keys, kept):
    project.toy_config(keys)
    paths = save_accuracies(project, 0.7, 0.9, 0.8)
    project.once()
    winner = paths[1].read_bytes()
    paths[1].unlink()
    assert project.rows("SELECT rank, step FROM best") == kept
    assert len(list(project.state.glob("kept/*"))) == len(kept)
    project.run("export", "best", "-o", "ship", status=0 if kept else 1)
    assert [path.read_bytes() for path in project.root.glob("ship/*.safetensors")] == [winner] * len(kept)


def test_prune_spares_only_copies_that_an_undone_edit_would_rank(project):
    project.toy_config(BEST)
    paths = [project.save(step) for step in (1, 2, 3)]
    project.once()
    for path in paths:
        path.unlink()
    project.toy_config('best = { metric = "score", mode = "max", keep = 1 }')
    project.once()
    project.run("prune", "--yes")
    project.toy_config(BEST)
    project.once()
    assert project.column("SELECT step FROM best ORDER BY rank") == [3, 2, 1]


def test_a_damaged_copy_is_never_shipped_and_is_made_again(project):
    project.toy_config(BEST)
    original = project.save(1)
    project.once()
    kept = Path(*project.column("SELECT path FROM best"))
    before = kept.stat()
    kept.write_bytes(bytes(before.st_size))
    os.utime(kept, ns=(before.st_atime_ns, before.st_mtime_ns))
    project.run("export", "best", "-o", "ship")
    project.once()
    assert kept.read_bytes() == (project.root / "ship" / kept.name).read_bytes() == original.read_bytes()


def test_a_new_first_is_synced_before_the_last_one_goes(project):
    project.toy_config()
    save_accuracies(project, 0.9, 0.7)
    script = """
import os, sys
sync = os.fsync
os.fsync = lambda descriptor: (print("synced", os.readlink(f"/proc/self/fd/{descriptor}")), sync(descriptor))
sys.addaudithook(lambda event, values: event == "os.remove" and print("removed", values[0]))
from orchestrator.cli import main
main()
"""
    command = [COMMAND[0], "-u", "-c", script, "start", "--once"]
    lines = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=True).stdout
    assert 0 <= lines.find(f"synced {project.state}/kept/1/ckpt-1") < lines.find(f"removed {project.state}/kept/2/ckpt")


@pytest.mark.parametrize(
    ("file", "folder", "copy"), [(0o600, 0o755, 0o600), (0o644, 0o700, 0o600), (0o644, 0o755, 0o644)]
)
def test_no_copy_is_more_open_than_its_original(project, file, folder, copy):
    project.toy_config(BEST)
    original = project.save(1)
    original.chmod(file)
    original.parent.chmod(folder)
    project.run("start", "--once", umask=0o022)
    project.run("export", "best", "-o", "ship", umask=0o022)
    copies = [*project.column("SELECT path FROM best"), project.root / "ship" / original.name]
    assert [os.stat(path).st_mode & 0o777 for path in copies] == [copy, copy]


def test_a_folder_is_copied_whole_but_for_its_training_state(project):
    folder = project.root / "run/checkpoint-1"
    weights = ["2_Dense/model.safetensors", "model.safetensors"]
    others = [".metadata", "1_Pooling/config.json", "chat.tmpl", "model.onnx"]
    for name in weights:
        toy.save(folder / name, 1)
    for name in (*others, "optimizer.pt", "rng_state_0.pth", "global_step1/mp_rank_00_optim_states.pt"):
        project.write(f"run/checkpoint-1/{name}", "{}")
    project.write("tokens/vocab.txt", "a")
    (folder / "tokenizer").symlink_to(project.root / "tokens")
    (folder / "up").symlink_to(project.root)
    project.write("run/checkpoint-1/trainer_state.json", '{"global_step": 1}')
    project.config('[jobs.j]\nkind = "command"\nwatch = "run"\ncommand = ["echo", \'{"accuracy": 1}\']')
    project.once()
    # What is no part of the model may come later. The copy gains it, and nothing is scored again.
    project.write("run/checkpoint-1/onnx/decoder.onnx", "{}")
    project.once()
    folder.rename(project.root / "gone")
    project.run("export", "best", "-o", "ship")
    wanted = [*weights, *others, "onnx/decoder.onnx", "tokenizer/vocab.txt", "trainer_state.json"]
    assert files_in(project.root / "ship/checkpoint-1") == sorted(wanted)
    assert project.column("SELECT count(*) FROM evaluations") == [1]


def test_a_winner_is_shipped_although_its_copy_lacks_a_late_extra(project):
    toy.save(project.root / "run/final/model.safetensors", 1)
    job = '[jobs.j]\nkind = "command"\nwatch = "run"\ncommand = ["echo", \'{"score": 1}\']\n' + BEST
    project.config(job)
    project.once()
    project.write("run/final/model.onnx", "{}")
    project.config(f'[orchestrator]\nmin_free = "900TB"\n{job}')
    project.once(status=None)
    project.run("export", "best", "-o", "whole")
    assert files_in(project.root / "whole/final") == ["model.onnx", "model.safetensors"]
    (project.root / "run/final").rename(project.root / "gone")
    project.run("prune", "--yes")
    project.run("export", "best", "-o", "ship")
    assert files_in(project.root / "ship/final") == ["model.safetensors"]


def test_a_log_that_grows_in_a_folder_does_not_make_it_another(tmp_path):
    toy.save(tmp_path / "final/model.safetensors", 1)
    (log := tmp_path / "final/wandb/debug.log").parent.mkdir()
    log.write_text("a")
    directory = sources.locate(tmp_path)
    earlier = list_candidates(directory).candidates["final"]
    log.write_text("ab")
    assert earlier.is_unchanged(directory)
    assert list_candidates(directory).candidates["final"].identified_like(earlier) == earlier
    os.utime(log, (0, 0))
    assert list_candidates(directory).candidates["final"].identified_like(earlier).size == earlier.size + 1


def test_a_kill_while_rename_moves_a_pin_does_not_lose_it(project):
    project.toy_config()
    project.save(1)
    project.start()
    project.await_count(1)
    project.run("pause", "toy")
    waiting = project.save(2)
    project.await_count(1, "queued")
    project.run("stop")
    waiting.unlink()
    (project.root / "run").rename(project.root / "other")
    project.toy_config(watch="other")
    # The last change is the renaming of the pin's folder, after its record has been written.
    assert run_killed(project, 4, "rename", "run", "other", part="/pins/")
    project.run("rename", "run", "other")
    project.run("resume", "toy")
    project.once()
    assert project.states() == {1: "done", 2: "done"}


@pytest.fixture(scope="module")
def scored(shared_project):
    shared_project.toy_config(BEST)
    for step in (1, 2):
        shared_project.save(step)
    shared_project.once()
    return shared_project


@pytest.mark.parametrize("name", ["ckpt-1.safetensors", "card.json", "notes.txt"])
def test_an_export_never_replaces_one_that_was_touched(scored, tmp_path, name):
    scored.run("export", "run@1", "-o", tmp_path)
    content = (tmp_path / "card.json").read_text().replace('"step": 1', '"step": 5')
    (tmp_path / name).write_text(content)
    assert name in scored.run("export", "best", "-o", tmp_path, status=1).stderr
    assert (tmp_path / name).read_text() == content


def test_an_export_never_takes_a_kept_copy_for_an_earlier_one(scored, tmp_path):
    assert "its own files" in scored.run("export", "run@1", "-o", scored.state / "best/run/toy", status=1).stderr
    shutil.copytree(next(scored.state.glob("kept/*")), tmp_path / "backup")
    scored.run("export", "run@1", "-o", tmp_path / "backup", status=1)
    assert (tmp_path / "backup/ckpt-2.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_current_folder", [False, True])
def test_an_export_that_is_killed_leaves_a_whole_one_or_none(scored, tmp_path, is_current_folder):
    (ship := tmp_path / "ship").mkdir()
    options = ["-o", ship, "--config", scored.root / "orchestrator.toml"]
    wholes = [["card.json", f"ckpt-{step}.safetensors"] for step in (1, 2)]
    with type(scored)(tmp_path / "elsewhere") as caller:
        caller.root = ship if is_current_folder else caller.root
        change, was_killed = 3, True
        while was_killed:
            caller.run("export", "run@1", *options)
            assert (files_in(ship), sorted(os.listdir(tmp_path))) == (wholes[0], ["elsewhere", "ship"])
            was_killed, change = run_killed(caller, change, "export", "run@2", *options), change + 3
            shown = [name for name in files_in(ship) if not name.startswith(".orch")]
            assert shown in (*wholes, []) or (is_current_folder and "card.json" not in shown)
    assert change > 9


def test_exports_at_once_leave_one_whole(scored, tmp_path):
    exports = [scored.spawn(*COMMAND, "export", f"run@{step}", "-o", tmp_path / "ship") for step in (1, 2, 1, 2)]
    assert [each.wait() for each in exports] == [0] * 4
    card = json.loads((tmp_path / "ship/card.json").read_text())
    assert files_in(tmp_path) == ["ship/card.json", f"ship/{card['checkpoint']}"]
