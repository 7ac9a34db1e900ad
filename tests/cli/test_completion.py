"""What the shell and the editor are told."""

import json
import re
import tomllib

import pytest
from jsonschema import Draft202012Validator

from orchestrator.config.json_schema import config_schema
from orchestrator.config.loading import parse_job
from tests.support.project import ROOT


def test_the_shell_is_offered_jobs_and_runs(project):
    def offered(line):
        words = {"COMP_WORDS": f"orchestrator {line}", "COMP_CWORD": str(line.count(" ") + 1)}
        environment = project.environment | words | {"_ORCHESTRATOR_COMPLETE": "complete_bash"}
        return project.run(env=environment).stdout.split()

    assert offered("pause ") == []
    project.toy_config(watch="runs/*")
    assert offered("pause t") == ["toy"]
    project.save(1, run="runs/a")
    project.once()
    assert offered("logs ") == ["toy", "runs/a"]
    assert offered("errors runs/a@b") == ["runs/a@best"]


def test_the_schema_accepts_every_config_that_we_show(project):
    schema = json.loads(project.run("schema").stdout)
    Draft202012Validator.check_schema(schema)
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")))
    configs = re.findall(r"^```toml\n(.*?)^```", pages, re.DOTALL | re.MULTILINE)
    for config in (*configs, (ROOT / "orchestrator.toml").read_text(), (ROOT / "jobs/examples.toml").read_text()):
        Draft202012Validator(schema).validate(tomllib.loads(config))


USUAL = {"watch": "runs/*", "data": "valid.npz", "metrics": ["accuracy"]}


@pytest.mark.parametrize(
    "keys",
    [
        {"metrics": "accuracy", "best": True, "alerts": "quiet", "trainer_logs": "logs/*", "output": 0},
        {"timeout": "5m", "memory_limit": "1GB", "interval": 2, "alerts": False, "trainer_logs": False},
        {"data": {"a": "a.npz"}, "classes": [False, True], "task": "multi-label", "best": {"metric": "accuracy"}},
    ],
)
def test_the_schema_accepts_what_the_daemon_does(keys):
    parse_job(USUAL | keys, "test")
    Draft202012Validator(config_schema()).validate({"jobs": {"a": USUAL | keys}})


@pytest.mark.parametrize(
    "keys", [{"intervall": 2}, {"env": "CartPole-v1"}, {"kind": "episodes"}, {"alerts": ["loud"]}, {"every": 0}]
)
def test_the_schema_refuses_what_the_daemon_does(keys):
    assert not Draft202012Validator(config_schema()).is_valid({"jobs": {"a": USUAL | keys}})
