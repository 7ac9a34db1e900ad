import os
import shutil
import xml.etree.ElementTree

import numpy as np
import pytest

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.files import own_files
from orchestrator.core.files.outputs import write_output
from orchestrator.core.files.own_files import Proof
from orchestrator.core.paths import StateDir
from orchestrator.store.connection.lock import DaemonLock


def fill(folder, **files):
    for name, text in files.items():
        (path := folder / name.replace("_", "/")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return folder


def contents(folder):
    names = (name for name in own_files.names_in(folder) if (folder / name).is_file())
    return {name: (folder / name).read_text() for name in names}


def test_only_what_we_wrote_and_left_so_is_removed(tmp_path):
    own_files.record(folder := fill(tmp_path / "kept", a="1", b="2", sub_c="3"))
    fill(folder, b="edited", sub_mine="4")
    for _ in range(2):
        own_files.remove(folder)
        assert contents(folder) == {"b": "edited", "sub/mine": "4"}


def test_a_copy_with_other_times_is_still_ours(tmp_path):
    own_files.record(folder := fill(tmp_path / "kept", a="1", sub_c="3"))
    copy = shutil.copytree(folder, tmp_path / "copy")
    os.utime(copy / "a", (1, 1))
    own_files.remove(copy)
    assert not copy.exists()


def test_a_folder_that_became_a_link_to_the_original_is_not_followed(tmp_path):
    own_files.record(folder := fill(tmp_path / "kept", sub_c="3"))
    (folder / "sub").rename(tmp_path / "original")
    (folder / "sub").symlink_to(tmp_path / "original")
    own_files.remove(folder)
    assert contents(tmp_path / "original") == {"c": "3"}


def test_a_move_replaces_ours_and_makes_way_only_for_what_it_must(tmp_path):
    own_files.record(target := fill(tmp_path / "target", ours="old"))
    fill(target, theirs="in the way", beside="stays")
    own_files.record(source := fill(tmp_path / "source", ours="new", theirs="new"))
    own_files.move(source, target, lambda path: path.rename(tmp_path / "aside"))
    assert contents(target) == {"ours": "new", "theirs": "new", "beside": "stays"}
    assert ((tmp_path / "aside").read_text(), source.exists()) == ("in the way", False)


@pytest.mark.parametrize(
    ("proof", "is_seen"), [(Proof.MODIFICATION_TIME, False), (Proof.CHANGE_TIME, True), (Proof.CONTENT, True)]
)
def test_damage_that_keeps_the_size_and_the_time(tmp_path, proof, is_seen):
    own_files.record(folder := fill(tmp_path / "kept", a="1"))
    before = (folder / "a").stat()
    while (folder / "a").stat().st_ctime_ns == before.st_ctime_ns:
        fill(folder, a="0")
        os.utime(folder / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert own_files.is_damaged(folder, ["a"], proof) is is_seen


@pytest.mark.parametrize("kind", ["html", "svg", "png", "pdf", "dot", "npy"])
def test_an_output_replaces_only_an_untouched_output(tmp_path, kind):
    (path := tmp_path / f"out.{kind}").touch(0o600)
    for content in (b"first", b"second"):
        write_output(path, content, kind)
        assert path.read_bytes().startswith(content)
    assert path.stat().st_mode & 0o777 == 0o600
    for theirs in (path.read_bytes().replace(b"second", b"edited"), b"a checkpoint"):
        path.write_bytes(theirs)
        with pytest.raises(OrchestratorError, match="delete it, or name another"):
            write_output(path, b"third", kind)
        assert path.read_bytes() == theirs


def test_the_seal_does_not_disturb_readers(tmp_path):
    write_output(tmp_path / "a.svg", b"<svg/>", "svg")
    assert xml.etree.ElementTree.parse(tmp_path / "a.svg").getroot().tag == "svg"
    np.save(tmp_path / "plain.npy", [1, 2])
    write_output(tmp_path / "a.npy", (tmp_path / "plain.npy").read_bytes(), "npy")
    assert np.load(tmp_path / "a.npy").tolist() == [1, 2]


def test_an_output_never_takes_a_name_of_the_databases(tmp_path):
    (tmp_path / "results.db-wal").touch()
    with pytest.raises(OrchestratorError, match="daemon's"):
        write_output(tmp_path / "results.db-wal", b"x", "html", StateDir(tmp_path, tmp_path / "results.db"))


@pytest.mark.parametrize("name", ["daemon.log", "daemon.lock", "reserve", "identity.json", "digests.json"])
def test_a_folder_with_a_users_file_under_one_of_our_names_is_refused(tmp_path, name):
    (tmp_path / name).write_text("the user's")
    with pytest.raises(OrchestratorError, match=f"{name} is not ours"):
        DaemonLock(StateDir(tmp_path, tmp_path / "results.db"))
    assert contents(tmp_path) == {name: "the user's"}
