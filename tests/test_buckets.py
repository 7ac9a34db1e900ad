"""Runs and data in S3 and Google Cloud Storage, through the command."""

import json
import sys
import time
from contextlib import closing

import pytest

from tests.support import models, toy
from tests.support.disks import CannotMount, small_disk
from tests.support.project import wait_for
from tests.support.servers import SECRET, STAY_HERE, Bucket

pytestmark = pytest.mark.slow
TRAINER = """
import json, pathlib, keras, numpy as np, tensorflow as tf
from model import build
x, y, model, losses = np.random.normal(size=(29, 4)), np.arange(29) % 3, build(), {}
np.savetxt("valid.csv", np.c_[x, y], delimiter=",", header="a,b,c,d,y", comments="")
for step in range(1, 31):
    model.train_on_batch(x, y)
    losses[step] = float(model.test_on_batch(x, y))
    (folder := pathlib.Path(f"saves/{step}")).mkdir(parents=True)
    if step % 3 == 0:
        tf.train.Checkpoint(model=model).write(str(folder / f"ckpt-{step}"))
    elif step % 3 == 1:
        model.save(folder / f"ckpt-{step}.keras")
    else:
        model.save_weights(folder / f"ckpt-{step}.weights.h5")
json.dump(losses, open("losses.json", "w"))
"""
MODEL = """
import keras
def build():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, activation="softmax")])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    return model
"""


@pytest.fixture(params=["s3", "gs"])
def bucket(request, port_of, project):
    with closing(Bucket(request.param, port_of(request.param))) as made:
        project.environment |= made.environment
        yield made
        assert {each.method for each in made.gate.passed} <= {"GET"}


@pytest.fixture(scope="module")
def trained(shared_project):
    shared_project.write("model.py", MODEL)
    assert shared_project.spawn(sys.executable, "-c", TRAINER).wait(200) == 0
    return shared_project.root


def upload(bucket, trained, step):
    """Odd steps' files arrive in the other order."""
    files = sorted((trained / f"saves/{step}").iterdir(), reverse=bool(step % 2))
    for path in files:
        bucket.put(f"runs/a/{path.name}", path.read_bytes())
    return [f"runs/a/{path.name}" for path in files]


def test_rotating_checkpoints_in_three_formats_through_an_outage(project, bucket, trained):
    for index in range(1010):
        bucket.put(f"runs/a/a-note-{index}.txt", b".")
    bucket.put("data/valid.csv", (trained / "valid.csv").read_bytes())
    project.write("model.py", MODEL)
    project.config(
        "[orchestrator]\nscan_interval = 0.2\n"
        f'[jobs.j]\nwatch = "{bucket.url}/runs/*"\ndata = "{bucket.url}/data/valid.csv"\n'
        'model = "model.py:build"\nmetrics = ["loss"]\nlabel = "y"\nstep = "name"\ninterval = 0'
    )
    project.start()
    earlier = []
    for first in range(1, 31, 5):
        if first == 16:
            bucket.gate.close()
            wait_for(lambda: "cannot be" in json.dumps(project.status()))
        keys = [key for step in range(first, first + 5) for key in upload(bucket, trained, step)]
        for key in earlier:
            bucket.delete(key)
        if first == 16:
            bucket.gate.open()
        project.await_count(first + 4)
        earlier = keys
    project.run("stop")
    project.once()
    losses = {int(step): loss for step, loss in json.loads((trained / "losses.json").read_text()).items()}
    assert project.rows("SELECT run, state, attempts FROM evaluations") == [(f"{bucket.url}/runs/a", "done", 1)] * 30
    assert dict(project.rows("SELECT step, value FROM results")) == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_eval_inspect_and_init(project, bucket, trained):
    upload(bucket, trained, 28)
    keys = 'metrics = ["loss"]\nlabel = "y"'
    project.config(f'[jobs.j]\nwatch = "{bucket.url}/runs/*"\ndata = "{trained}/valid.csv"\n{keys}')
    loss = json.loads((trained / "losses.json").read_text())["28"]
    newest = f"{bucket.url}/runs/a/ckpt-28.keras"
    assert json.loads(project.run("eval", newest, "--json").stdout) == pytest.approx({"loss": loss}, rel=1e-4)
    assert json.loads(project.run("inspect", newest, "--json").stdout)["outputs"][0]["shape"] == [None, 3]
    written = project.run("init", f"{bucket.url}/runs", "--config", "new.toml").stdout
    assert f'watch = "{bucket.url}/runs/*"' in written


def test_an_overwrite_during_a_download_gives_a_copy_of_one_version(project, bucket):
    # It is downloaded in two pieces, and its last byte says which version it is of.
    last_byte = "scores['last'] = ctx.checkpoint.read_bytes()[-1]"
    versions = [toy.content(value, size=17_000_000, do=last_byte)[:-1] + bytes([value]) for value in (1, 2)]
    bucket.put("run/last.safetensors", versions.pop(0))

    def overwrite(path, headers):
        if versions and (headers["Range"] or "").startswith(f"bytes={16 << 20}"):
            bucket.put("run/last.safetensors", versions.pop())

    bucket.gate.before = overwrite
    project.toy_config(watch=f"{bucket.url}/run", settings="scan_interval = 0.2")
    project.start()
    project.await_count(1)
    assert (versions, sorted(project.rows("SELECT metric, value FROM results"))) == ([], [("last", 2), ("score", 2)])


def test_each_is_downloaded_once_and_a_skipped_one_never(project, bucket):
    for step in range(1, 5):
        bucket.put(f"run/ckpt-{step}.safetensors", toy.content(step, size=2_000_000))
    watch, keys = f"{bucket.url}/run", 'every = 2\nbest = { metric = "score", mode = "max" }'
    project.toy_config(keys, watch=watch, more=toy.table("newest", watch, 'select = "latest"'))
    project.once()
    scored = set(project.column("SELECT step FROM results"))
    megabytes = {step: round(bucket.gate.bytes_read(f"ckpt-{step}") / 1e6) for step in range(1, 5)}
    assert (len(scored) < 4, megabytes) == (True, {step: 2 * (step in scored) for step in range(1, 5)})
    project.once()
    assert round(bucket.gate.bytes_read("ckpt-") / 1e6) == 2 * len(scored)


@pytest.mark.parametrize(("refusal", "advice"), [(403, "credentials"), (503, "throttling"), (404, "bucket's name")])
def test_a_refusal_is_no_deletion_and_blocks_no_local_job(project, bucket, refusal, advice):
    bucket.put("runs/a/ckpt-1.safetensors", toy.content(1))
    project.toy_config(watch=f"{bucket.url}/runs/*", settings="scan_interval = 0.2", more=toy.table("local"))
    project.start()
    project.await_count(1)
    bucket.gate.refusal = refusal
    bucket.put("runs/a/ckpt-2.safetensors", toy.content(2))
    wait_for(lambda: advice in project.run("status").stdout)
    project.save(3)
    project.await_count(2)
    assert project.column("SELECT present FROM _checkpoints WHERE name LIKE 'ckpt-1.%'") == [1]
    shown = project.run("status").stdout + project.run("logs").stdout + project.output
    bucket.gate.refusal = None
    project.await_count(3)
    wait_for(lambda: advice not in project.run("status").stdout)
    project.run("stop")
    assert project.states() == {1: "done", 2: "done", 3: "done"}
    stored = (project.state / "results.db").read_bytes().decode("latin1")
    assert not any(secret in shown + stored for secret in (SECRET, STAY_HERE["AWS_ACCESS_KEY_ID"]))


def test_once_says_that_it_could_not_look(project, bucket):
    bucket.gate.refusal = 403
    project.toy_config(watch=f"{bucket.url}/runs/*")
    done = project.once(status=1)
    assert "credentials" in done.stdout + done.stderr


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_changed_data_in_a_bucket_is_another_version_of_the_job(project, bucket, trained):
    header, *rows = (trained / "valid.csv").read_text().splitlines(keepends=True)
    keys = 'metrics = ["loss"]\nlabel = "y"'
    project.config(f'[jobs.j]\nwatch = "{trained}/saves/1"\ndata = "{bucket.url}/data/*.csv"\n{keys}')
    bucket.put("data/a.csv", "".join([header, *rows[:9]]).encode())
    project.once()
    bucket.put("data/a.csv", "".join([header, *rows]).encode())
    project.once()
    loss = json.loads((trained / "losses.json").read_text())["1"]
    assert project.column("SELECT value FROM results") == [pytest.approx(loss, rel=1e-4)]
    assert project.column("SELECT count(*) FROM all_results") == [2]


@pytest.mark.parametrize("status", [400, 403])
def test_an_object_that_cannot_be_read_holds_up_no_other_and_is_scored_once_it_can_be(project, bucket, status):
    for step in (1, 2):
        bucket.put(f"run/ckpt-{step}.safetensors", toy.content(step))
    bucket.gate.before = lambda path, _: status * ("ckpt-1" in path)
    project.toy_config(watch=f"{bucket.url}/run", settings="scan_interval = 0.2")
    project.start()
    project.await_count(1)
    assert project.states() == {1: "failed", 2: "done"}
    assert "cannot be read" in project.job()["last_failed"][0]["reason"]
    bucket.gate.before = lambda path, _: None
    project.await_count(2)
    assert sorted(project.rows("SELECT step, state FROM evaluations")) == [(1, "done"), (2, "done")]


def test_a_piece_that_fails_is_read_again_and_no_other_is(project, bucket):
    bucket.put("run/ckpt-1.safetensors", toy.content(1, size=40_000_000))
    refusals = [503, 500, 429]
    second_piece = f"bytes={16 << 20}"
    bucket.gate.before = lambda _, headers: (
        refusals and (headers["Range"] or "").startswith(second_piece) and refusals.pop()
    )
    project.toy_config(watch=f"{bucket.url}/run")
    project.once()
    assert (refusals, project.states(), round(bucket.gate.bytes_read("ckpt-1") / 1e6)) == ([], {1: "done"}, 40)


def test_no_request_comes_before_retry_after_has_passed(project, bucket):
    bucket.put("run/ckpt-1.safetensors", toy.content(1))
    asked_at = []
    bucket.gate.retry_after = "2"
    bucket.gate.before = lambda *_: asked_at.append(time.monotonic()) or 429 * (len(asked_at) == 1)
    project.toy_config(watch=f"{bucket.url}/run")
    project.once()
    assert (asked_at[1] - asked_at[0] >= 2, project.states()) == (True, {1: "done"})


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_no_key_vanishes_for_its_spelling(project, bucket):
    keys = ["runs/a//ckpt-1", "runs/a/./ckpt-2", "runs//b/ckpt-3", "runs/a/ckpt-4", "runs/a//ckpt-4"]
    for step, key in enumerate(keys, 1):
        bucket.put(f"{key}.safetensors", toy.content(step))
    project.toy_config(watch=f"{bucket.url}/runs/*")
    project.once()
    assert sorted(project.column("SELECT value FROM results")) == [1, 2, 3, 4]
    assert "runs/a//ckpt-4" in project.run("status").stdout


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_data_that_has_no_room_is_not_downloaded(project, bucket, trained):
    bucket.put("data/a.csv", bytes(20_000_000))
    try:
        with small_disk(project.root / "disk", 20) as disk:
            job = f'watch = "{trained}/saves/1"\ndata = "{bucket.url}/data/*.csv"\nmetrics = ["loss"]'
            project.config(f'[orchestrator]\nstate_dir = "{disk}"\n[jobs.j]\n{job}')
            assert "no room for its data (20MB)" in project.once(status=1).stderr
    except CannotMount as error:
        pytest.skip(str(error))
    assert bucket.gate.bytes_read("a.csv") == 0


def shard(name, value):
    header = json.dumps({name: {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes([value])


SUMMING = """
def factory():
    return lambda ctx: {"sum": sum(path.read_bytes()[-1] for path in ctx.checkpoint.glob("model-*"))}
"""


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_shards_of_two_saves_are_never_mixed_and_a_late_file_loses_no_copy(project, bucket):
    names = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    bucket.put("run/last/config.json", b'{"model_type": "bert"}')
    bucket.put("run/last/model.safetensors.index.json", json.dumps({"weight_map": names}).encode())
    for tensor, name in names.items():
        bucket.put(f"run/last/{name}", shard(tensor, 1))
    project.write("job.py", SUMMING)
    project.config(
        f'[orchestrator]\nscan_interval = 0.2\n[jobs.j]\nwatch = "{bucket.url}/run"\nkind = "python"\n'
        'entry = "job.py:factory"\ninterval = 0\nbest = { metric = "sum", mode = "max" }'
    )
    project.start()
    project.await_count(1)
    bucket.put(f"run/last/{names['a']}", shard("a", 10))
    wait_for(lambda: "only some of its shards" in (project.job()["waiting_for"] or ""))
    bucket.put(f"run/last/{names['b']}", shard("b", 10))
    project.await_count(2)
    bucket.put("run/last/tokenizer.json", b"{}")
    wait_for(lambda: project.column("SELECT 1 FROM _checkpoints WHERE found LIKE '%tokenizer.json%'"))
    project.run("stop")
    for name in names.values():
        bucket.delete(f"run/last/{name}")
    project.once(status=None)
    assert project.column("SELECT value FROM results ORDER BY evaluation_id") == [2, 20]
    assert project.column("SELECT value FROM best WHERE rank = 1") == [20]


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_keras_shards_may_come_before_their_manifest(project, bucket, tmp_path):
    models.save_in_shards(models.classifier(steps=0), tmp_path / "m.weights.json")
    for path in tmp_path.glob("m_*"):
        bucket.put(f"run/{path.name}", path.read_bytes())
    project.write("job.py", "def factory():\n    return lambda ctx: {'one': 1}")
    keys = 'kind = "python"\nentry = "job.py:factory"\ninterval = 0'
    project.config(f'[orchestrator]\nscan_interval = 0.2\n[jobs.j]\nwatch = "{bucket.url}/run"\n{keys}')
    project.start()
    wait_for(lambda: "it is a shard" in (project.job()["waiting_for"] or ""))
    bucket.put("run/m.weights.json", (tmp_path / "m.weights.json").read_bytes())
    project.await_count(1)
    assert project.rows("SELECT checkpoint, state FROM evaluations") == [("m.weights.json", "done")]
