"""Installed outside the checkout and beside a trainer's environment, with the commands of the guide."""

import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.project import REAL, ROOT, Project
from tests.test_examples import code_in
from tests.test_real import check_against_expected

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
SHIPPED = ("orchestrator", "migrations", "jobs", "orchestrator.toml", "pyproject.toml", "README.md", ".gitignore")
INSTALLING, SHARING, LINKING = code_in(ROOT / "docs/guides/installing.md", "sh")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_source(target):
    target.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, target / name)
    return target


class Home:
    """A user whose shell has the trainer's environment active."""

    def __init__(self, folder):
        self.folder, self.trainers = folder, folder / "trainer-env"
        venv.create(self.trainers, with_pip=True)
        (folder / "source").mkdir()
        (folder / "source/only_the_trainers.py").write_text("ANSWER = 42")
        (next(self.trainers.glob("lib/*/site-packages")) / "editable.pth").write_text(str(folder / "source"))
        self.before = self.trainers_files()

    def trainers_files(self):
        paths = (path for path in self.trainers.rglob("*") if "__pycache__" not in path.parts)
        return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}

    def shell(self, project, script, cwd=None):
        path = f"{self.trainers}/bin:{self.folder}/.local/bin:{project.environment['PATH']}"
        changes = {"HOME": str(self.folder), "PATH": path, "PYTHONPATH": "", "PIP_COMPILE": "false"}
        return run("sh", "-ec", script, cwd=cwd or project.root, env=project.environment | changes)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("home"))
    source = copy_source(home.folder / "checkout")
    with Project(home.folder / "installing") as project:
        # The guide's home is a folder of the test's, but pip keeps the settings and the cache of the real one.
        script = INSTALLING.replace("~/", f"{home.folder}/").replace(" .\n", f" -c {ROOT}/constraints.txt .\n")
        home.shell(project, f"export HOME={project.environment['HOME']}\n{script}", cwd=source)
    shutil.rmtree(source)
    yield home
    shutil.rmtree(home.folder)


def test_the_demo_and_other_peoples_checkpoints(project, home):
    printed = home.shell(project, "orchestrator demo")
    assert project.processes() == []
    assert all(
        part in printed
        for part in ("digits: 5 runs", "typo: worsening", "cartpole: 1 run", "The worst examples", "stroke=thin")
    )
    assert (project.root / ".orchestrator/demo/report.html").read_text().count("<img") == 24
    suggested = next(line for line in printed.splitlines() if "orchestrator query" in line)
    assert "digits" in home.shell(project, suggested)
    for folder in ("keras3_mnist", "keras3_weights_mnist") if REAL.is_dir() else ():
        project.state = project.root / folder
        home.shell(
            project, f"orchestrator start --once --config {REAL / folder}/orchestrator.toml --state-dir {folder}"
        )
        check_against_expected(project, REAL / folder)


def test_a_job_finds_the_trainers_packages_and_the_trainer_ours_with_no_change_to_its_environment(project, home):
    project.toy_config()
    project.save(1, do="import only_the_trainers; scores['score'] = only_the_trainers.ANSWER")
    home.shell(project, f"{SHARING}\norchestrator start --once")
    assert project.column("SELECT value FROM results") == [42]
    asking = "python -c 'from orchestrator.callbacks import should_stop; print(should_stop(\"run\"))'"
    assert home.shell(project, f"{LINKING}\n{asking}") == "None\n"
    assert home.trainers_files() == home.before


def test_a_wheel_can_be_built_from_the_source_archive(tmp_path):
    source = copy_source(tmp_path / "source")
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    listed = run(sys.executable, "-m", "zipfile", "--list", *source.glob("dist/*.whl"))
    shipped = {"orchestrator/migrations/env.py", "orchestrator/jobs/digits.py", "orchestrator.toml"}
    assert shipped <= set(listed.split())
