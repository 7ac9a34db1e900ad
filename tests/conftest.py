import compileall
import os
from functools import cache, partial

import pytest

from orchestrator.core.processes import NO_ACCELERATORS, ONEDNN_ON
from tests.support.project import ROOT, Project
from tests.support.servers import keep_libraries_here, serve

os.environ.update(NO_ACCELERATORS | ONEDNN_ON, TF_CPP_MIN_LOG_LEVEL="3")
keep_libraries_here()


def pytest_configure(config):
    """Where Python is told to write no bytecode, each of the tests' many processes would compile our source again."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(ROOT / "orchestrator", quiet=1)


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path / "project") as made:
        yield made


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("shared") / "project") as made:
        yield made


@pytest.fixture(scope="module")
def port_of(tmp_path_factory):
    """Of the server of that kind, which starts when it is first asked for."""
    with Project(tmp_path_factory.mktemp("servers") / "project") as made:
        yield cache(partial(serve, made))
