import shutil

import pytest

from orchestrator.config.loading import parse_job
from orchestrator.config.schema import Config, Settings
from orchestrator.config.versions import Versioner
from orchestrator.core.paths import StateDir


@pytest.fixture
def folder(tmp_path):
    (base := tmp_path / "a").mkdir()
    for name, text in {"m.py": "def build():\n    return 1\n", "d.npz": "data", "extra.txt": "1"}.items():
        (base / name).write_text(text)
    return base


def version(base, **keys):
    keys = {
        "watch": "r",
        "model": "m.py:build",
        "data": "d.npz",
        "metrics": ["mae", "mse"],
        "depends_on": ["*.txt"],
    } | keys
    return Versioner(base / "digests.json").version(
        parse_job(keys, "test"), Config(base / "o.toml", Settings(), {}, StateDir(base / "state", base / "state/db"))
    )


def test_an_edit_of_an_imported_file_makes_a_new_version_until_it_is_undone(folder):
    (folder / "parts").mkdir()
    files = {
        "m.py": "from parts import net\nif __name__ == '__main__':\n    import training",
        "parts/net.py": "from .sizes import WIDTH",
        "parts/sizes.py": "WIDTH = 1",
        "training.py": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    before = version(folder)
    (folder / "training.py").write_text("EPOCHS = 2")
    assert (version(folder).id, before.changed_file()) == (before.id, None)
    (folder / "parts/sizes.py").write_text("WIDTH = 20")
    assert before.changed_file() == str(folder / "parts/sizes.py")
    assert version(folder).id != before.id
    assert version(folder).parts.shared != before.parts.shared
    (folder / "parts/sizes.py").write_text("WIDTH = 1")
    assert version(folder).id == before.id


def test_what_cannot_change_a_score_keeps_the_version(folder):
    before = version(folder)
    (folder / "m.py").write_text("# A comment.\ndef build( ):\n\n    return 1  # Another.\n")
    (folder / "d.npz").touch()
    moved = shutil.copytree(folder, folder.with_name("b"))
    keys = {
        "interval": 1,
        "best": {"metric": "mae"},
        "summaries": ["weights"],
        "timeout": 5,
        "metrics": ["mse", "mae"],
        "seed": 0,
    }
    assert version(moved, **keys).id == before.id
    assert before.changed_file() == str(folder / "m.py")


@pytest.mark.parametrize("name", ["m.py", "d.npz", "extra.txt"])
def test_a_named_file_makes_a_new_version_until_the_change_is_undone(folder, name):
    before, original = version(folder).id, (folder / name).read_text()
    (folder / name).write_text("x = 2\n")
    assert version(folder).id != before
    (folder / name).write_text(original)
    assert version(folder).id == before


@pytest.mark.parametrize("keys", [{"seed": 1}, {"max_examples": 5}, {"metrics": ["mae"]}, {"logits": True}])
def test_a_scoring_key_makes_a_new_version(folder, keys):
    assert version(folder, **keys).id != version(folder).id


def test_swapping_namesakes_makes_a_new_version_and_our_own_files_do_not(folder):
    keys = {"data": {"a": "a/d.npz", "b": "b/d.npz"}, "depends_on": ["a", "state"]}

    def write(*contents):
        for name, content in zip(("a/d.npz", "b/d.npz", "state/log"), contents, strict=True):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(content)
        return version(folder, **keys).id

    assert write("1", "2", "x") == write("1", "2", "y") != write("2", "1", "y")


def test_a_folder_of_images_counts_by_its_content_and_where_each_lies(folder):
    for name in ("images/ash/1.png", "images/elm/2.png", "images/elm/3.png", "elsewhere/4.png"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "images/oak").symlink_to(folder / "elsewhere")
    seen = [version(folder, data="images").id]
    (folder / "images/elm/2.png").rename(folder / "images/ash/2.png")
    seen.append(version(folder, data="images").id)
    (folder / "elsewhere/4.png").write_text("another picture")
    seen.append(version(folder, data="images").id)
    assert len(set(seen)) == 3
    assert version(shutil.copytree(folder, folder.with_name("b")), data="images").id == seen[-1]


@pytest.mark.parametrize("keys", [{"classes": "names.py"}, {"transform": "names.py:scale"}])
def test_the_files_of_classes_and_of_a_transform_count(folder, keys):
    (folder / "names.py").write_text("ash\nelm\n")
    before = version(folder, **keys).id
    (folder / "names.py").write_text("elm\nash\n")
    assert version(folder, **keys).id != before
