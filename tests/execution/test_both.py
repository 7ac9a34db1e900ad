"""One suite for both executors. The Dask one has a real scheduler and two workers."""

import queue
import socket
from contextlib import closing

import pytest

from orchestrator.config.loading import load_config, parse_job
from orchestrator.config.versions import Version
from orchestrator.execution import create_executor
from orchestrator.protocol.messages import CheckpointCopy, Fault, Request
from tests.support.cluster import Cluster
from tests.support.project import Project, wait_for


class Rig:
    def __init__(self, project, executor, reports):
        self.project, self.executor, self.reports, self.count = project, executor, reports, 0

    def submit(self, do="", until=None, version="1", **keys):
        self.count += 1
        job = parse_job({"watch": "run", "kind": "python", "entry": "toy_job.py:factory"} | keys, "test")
        checkpoint, scratch = (
            CheckpointCopy(self.project.save(self.count, do=do, until=until), "opaque", None),
            self.project.state / "scratch",
        )
        self.executor.submit(
            Request(
                self.count,
                "toy",
                job,
                Version(version, ()),
                self.project.root,
                "run",
                checkpoint,
                1,
                0,
                scratch / str(self.count),
                scratch,
            )
        )
        return self.count

    def until(self, condition):
        heard = [self.reports.get(timeout=90)]
        while not condition(heard[-1]):
            heard.append(self.reports.get(timeout=90))
        return heard

    def outcome(self, *arguments, **keys):
        self.submit(*arguments, **keys)
        return self.until(lambda report: report.outcome)[-1].outcome


@pytest.fixture(scope="module", params=["local", pytest.param("dask", marks=pytest.mark.slow)])
def rig(request, tmp_path_factory):
    with Project(tmp_path_factory.mktemp("executor") / "project") as project:
        settings, reports = "workers = 2", queue.Queue()
        if request.param == "dask":
            cluster = Cluster(project)
            cluster.scheduler(), cluster.worker(), cluster.worker()
            settings = cluster.settings
        config = load_config(project.toy_config(settings=settings))
        for folder in (config.state.scratch, config.state.pins):
            folder.mkdir(parents=True)
        with closing(create_executor(config, reports.put)) as executor:
            wait_for(lambda: executor.capacity() == 2)
            yield Rig(project, executor, reports)


def test_a_warm_cpu_only_worker_serves_its_version_alone(rig):
    do = "scores.update(pid=os.getpid(), gpu=int(os.environ['CUDA_VISIBLE_DEVICES']))"
    first, second, other = (rig.outcome(do, version=version).scores for version in ("a", "a", "b"))
    assert first["default", "pid"] == second["default", "pid"] != other["default", "pid"]
    assert first["default", "gpu"] == -1


def test_progress_logs_and_samples_come_while_it_runs_and_only_once(rig):
    rig.submit("print('early'); ctx.progress(1, 2)\nwhile not Path('go').exists(): time.sleep(0.01)\nctx.log('late')")
    heard = rig.until(lambda report: report.samples)
    assert (heard[-1].outcome, heard[-1].progress.done, heard[-1].host) == (None, 1, socket.gethostname())
    rig.project.write("go", "")
    heard += rig.until(lambda report: report.outcome)
    assert [line.message for report in heard for line in report.logs] == ["early", "late"]


@pytest.mark.parametrize(
    ("keys", "do", "reason"),
    [
        ({"timeout": 0.3}, "time.sleep(600)", "timeout"),
        ({"memory_limit": "150MB"}, "b = b'x' * 10**8 * 3", "memory_limit"),
        ({}, "os.abort()", "SIGABRT"),
    ],
)
def test_limits_and_crashes(rig, keys, do, reason):
    failure = rig.outcome(do, **keys)
    assert (failure.fault, reason in failure.reason) == (Fault.CRASH, True)


def test_two_run_at_once_and_one_is_cancelled(rig):
    doomed, spared = rig.submit(until="never"), rig.submit(until="soon")
    for wanted in (doomed, spared):
        rig.until(lambda report, wanted=wanted: report.evaluation_id == wanted and report.progress)
    rig.executor.cancel(doomed)
    last = rig.until(lambda report: report.outcome)[-1]
    assert (last.evaluation_id, last.outcome.fault) == (doomed, Fault.INTERRUPTED)
    rig.project.write("soon", "")
    assert rig.until(lambda report: report.outcome)[-1].outcome.scores == {("default", "score"): spared}
