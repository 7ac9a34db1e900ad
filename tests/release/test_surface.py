"""What was written against a release keeps working. Each numbered folder holds what that release gave."""

import json
import re
from pathlib import Path

import pytest

from tests.release import surface
from tests.support.project import ROOT


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*/surface.json")), ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def test_every_config_keeps_its_version(released):
    assert surface.versions().items() >= released["versions"].items()


def test_every_command_takes_what_it_took(released):
    today = surface.commands()
    for name, then in released["commands"].items():
        assert today[name]["arguments"][: len(then["arguments"])] == then["arguments"]
        assert set(today[name]["flags"]) >= set(then["flags"])
        assert set(today[name]["required"]) <= set(then["required"])


def test_every_python_name_takes_what_it_took(released):
    today = surface.python_names()
    for name, then in released["python"].items():
        by_position = [parameter for parameter in then if parameter[1] == "POSITIONAL_OR_KEYWORD"]
        assert today[name][: len(by_position)] == by_position
        assert all(parameter in today[name] for parameter in then)
        assert all(parameter in then or parameter[2] is not None for parameter in today[name])


def test_the_version_is_the_changelogs_newest_and_no_earlier_releases(project):
    versions = re.findall(r"^## (\d+)\.(\d+)\.(\d+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert project.run("--version").stdout == f"orchestrator {'.'.join(versions[0])}\n"
    numbers = [tuple(map(int, each)) for each in versions]
    assert numbers == sorted(set(numbers), reverse=True)
    # Once a release has its folder here, the next needs a number of its own.
    assert len(versions) == len(list(Path(__file__).parent.glob("*/surface.json"))) + 1
