"""One suite for every framework but TensorFlow: each case in `trainers/`, and each format that they write."""

import csv
import json
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest

from orchestrator.checkpoints.formats.base import Incomplete, NotACheckpoint
from tests.support import cases
from tests.support.cluster import Cluster
from tests.support.formats import candidates, judge, require_every_cut_to_fail
from tests.support.project import Project

pytestmark = pytest.mark.slow
TRAINERS = {
    "torch": "pytorch.py",
    "lightning": "with_lightning.py",
    "transformers": "with_transformers.py",
    "sb3": "with_sb3.py",
    "flax": "with_flax.py",
    "keras-on-torch": "with_keras.py",
    "keras-on-jax": "with_keras.py",
}


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    @cache
    def score(framework):
        with Project(tmp_path_factory.mktemp(framework) / "project") as project:
            if "keras-on-" in framework:
                project.environment["KERAS_BACKEND"] = framework.removeprefix("keras-on-")
            try:
                return project, cases.train_and_score(project, TRAINERS[framework])
            except (AssertionError, subprocess.TimeoutExpired) as error:
                return error, None

    def get(framework):
        project, expected = score(framework)
        assert expected, project
        return project, expected

    return get


@pytest.mark.parametrize(
    ("framework", "name"), [(framework, name) for framework, file in TRAINERS.items() for name in cases.names_in(file)]
)
def test_each_case_gets_the_frameworks_own_scores_or_its_reason(scored, framework, name):
    project, expected = scored(framework)
    cases.check(project, name, expected[name])
    assert not (project.root / "sprung").exists()
    assert project.column("SELECT message FROM logs WHERE message LIKE '%the scores stand%'") == []


# By checkpoint: its framework, its format, and the files of it whose absence only a worker can judge.
SAMPLES = {
    "every_container/a.pt": ("torch", "torch", ()),
    "every_container/old.pth": ("torch", "torch", ()),
    "every_container/c.safetensors": ("torch", "safetensors", ()),
    "every_container/e.safetensors.index.json": ("torch", "torch-shards", ()),
    "every_container/step_9": ("torch", "torch-folder", ()),
    "whole_module/m.ckpt": ("lightning", "torch", ()),
    "the_trainer_and_its_final_model/checkpoint-3": ("transformers", "transformers", ("config.json", "tokenizer")),
    "shards_and_numbered_labels/m": ("transformers", "transformers", ("config.json", "tokenizer")),
    "adapter/m": ("transformers", "transformers", ("config.json", "tokenizer")),
    "sac_with_statistics_beside_it/agent.zip": ("sb3", "sb3", ("vec_normalize",)),
    "manager_with_items/5": ("flax", "orbax", ("_CHECKPOINT_METADATA",)),
    "across_devices/state_5": ("flax", "orbax", ("_CHECKPOINT_METADATA",)),
    "native_layer_in_orbax/0": ("keras-on-torch", "keras-orbax", ("_CHECKPOINT_METADATA",)),
}
# Scoring reads none of these. Orbax's folder for each process has earlier versions of its index.
NOT_READ = ("training_args", "README", "commit_success", "_sharding", "array_metadatas", "ocdbt.process_", "/notes/")


@pytest.mark.parametrize("sample", SAMPLES)
def test_each_format_is_known_by_content_and_never_passes_cut_short_or_without_a_file(scored, tmp_path, sample):
    (framework, found, left_to_a_worker), (run, name) = SAMPLES[sample], sample.split("/")
    folder = shutil.copytree(scored(framework)[0].root / "runs" / run, tmp_path / "copy")
    assert judge(folder, name).format.name == found
    files = [file.name for file in candidates(folder)[name].files if not any(part in file.name for part in NOT_READ)]
    assert not any("optimizer" in file for file in files)
    require_every_cut_to_fail(folder, name, files)
    for file in (file for file in files if not any(part in file for part in left_to_a_worker)):
        (folder / file).rename(tmp_path / "aside")
        with pytest.raises((Incomplete, NotACheckpoint, KeyError)):
            judge(folder, name)
        (tmp_path / "aside").rename(folder / file)


def test_a_flipped_byte_in_a_zip_is_caught(scored, tmp_path):
    content = bytearray((scored("torch")[0].root / "runs/no_model/m.pt").read_bytes())
    content[content.index(b"m/data/0") + 100] ^= 0xFF
    (tmp_path / "m.pt").write_bytes(content)
    with pytest.raises(Incomplete, match="checksum"):
        judge(tmp_path, "m.pt")


def test_diagnostics_are_given_or_said_to_be_missing(scored):
    project, job = scored("torch")[0], "functions_and_diagnostics"
    norms = dict(
        project.rows("SELECT name, norm FROM variables JOIN evaluations ON id = evaluation_id WHERE job = ?", job)
    )
    assert norms["head.weight"] == pytest.approx(float((project.root / "norm").read_text()))
    assert 'no "gradients" summaries for this job' in project.run("logs", job).stdout
    assert "(32, 3)" in project.run("tensors", f"runs/{job}@latest", "head").stdout
    assert project.run("tensors", "runs/not_finite@latest", "--non-finite").stdout.startswith("body.1 is the first")


def test_kept_copies_hold_what_scoring_needs_and_no_more(scored):
    project, expected = scored("transformers")
    job = "the_trainer_and_its_final_model"
    best = project.state / "best/runs" / job / job / "best"
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= {path.name for path in best.iterdir()}
    assert not list((project.state / "kept").rglob("optimizer*"))
    again = json.loads(project.run("eval", best, "--job", job, "--json").stdout)
    assert again["loss"] == pytest.approx(min(each["loss"] for each in expected[job]["scores"].values()), rel=1e-4)
    assert "better" in project.run("errors", f"runs/{job}@best").stdout
    project, expected = scored("sb3")
    job = "sac_with_statistics_beside_it"
    again = json.loads(
        project.run("eval", project.state / "best/runs" / job / job / "best.zip", "--job", job, "--json").stdout
    )
    assert again["reward_mean"] == pytest.approx(expected[job]["scores"]["agent.zip"]["reward_mean"], rel=1e-4)


@pytest.mark.parametrize(
    ("framework", "run", "inspected", "written"),
    [
        ("lightning", "whole_module/m.ckpt", "10 (stored)", 'model = "trainer.py:Classifier"'),
        ("transformers", "causal/m", "GPT2LMHeadModel", 'metrics = ["perplexity"]'),
        ("sb3", "dqn/agent.zip", "q_net.q_net.0.weight", 'kind = "episodes"'),
    ],
)
def test_inspect_and_init(scored, tmp_path, framework, run, inspected, written):
    project = scored(framework)[0]
    assert inspected in project.run("inspect", f"runs/{run}").stdout
    assert written in project.run("init", f"runs/{run.partition('/')[0]}", "--config", "new.toml").stdout


def test_a_missing_extra_is_named(scored, project):
    shutil.copytree(scored("sb3")[0].root / "runs/dqn", project.root / "run")
    project.write("absent/stable_baselines3.py", "raise ModuleNotFoundError(name='stable_baselines3')")
    project.environment["PYTHONPATH"] = str(project.root / "absent")
    project.config('[jobs.j]\nkind = "episodes"\nwatch = "run"\nenv = "CartPole-v1"')
    assert "pip install '.[sb3]'" in project.once(status=1).stderr


PRIVATE = """
import torch
from orchestrator.backends.torch import internals as ours

for name in (*ours._REBUILDERS, *ours._WRAPPERS):
    assert callable(getattr(torch._utils, name)), name
assert ours.for_tensors("torch.serialization", "_get_layout")("torch.strided") is torch.strided
layer = torch.nn.BatchNorm1d(1)
assert layer.state_dict()._metadata[""]["version"] and not ours.has_hooks(layer)
assert "_orig_mod" in torch._dynamo.eval_frame.OptimizedModule._opt_mod_attributes
"""


def test_what_we_use_of_pytorchs_own_has_not_moved(project):
    cases.python(project, "-c", PRIVATE)


def test_a_dask_worker_scores_the_same(scored, project):
    trained, expected = scored("torch")
    cases.bring(project, "pytorch.py")
    cluster, job = Cluster(project), expected["data_loader"]
    cluster.scheduler(), cluster.worker()
    keys = job["keys"] | {"watch": str(trained.root / job["keys"]["watch"])}
    project.config(f"[orchestrator]\n{cluster.settings}\n{cases.table('j', keys)}")
    project.once()
    cases.check(project, "j", job)


HUB = """
import json, sys, huggingface_hub, transformers
try:
    wanted = ["*.safetensors", "config.json", "tok*", "vocab*"]
    huggingface_hub.snapshot_download(sys.argv[1], local_dir="run/hub", allow_patterns=wanted)
except Exception as error:
    sys.exit(print(json.dumps({"absent": type(error).__name__})))
found = transformers.pipeline("text-classification", "run/hub", top_k=None)(sys.argv[2:])
print(json.dumps([{each["label"]: each["score"] for each in row} for row in found]))
"""
REVIEWS = {
    "A warm, funny film that earns every one of its tears.": "POSITIVE",
    "Two hours of my life, and I want them back.": "NEGATIVE",
    "Not bad at all.": "POSITIVE",
    'The "twist" is visible from the opening credits.': "NEGATIVE",
    "I expected to hate it, and somehow didn't.": "POSITIVE",
    "Beautifully shot; nothing happens.": "NEGATIVE",
}


def test_a_published_model_gets_the_pipelines_own_result(project):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    project.environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(project.root / "cache")}
    found = json.loads(cases.python(project, "-c", HUB, name, *REVIEWS))
    if "absent" in found:
        pytest.skip(f"{name} cannot be downloaded here: {found['absent']}")
    with (project.root / "valid.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("review", "label"), *REVIEWS.items()])
    project.config('[jobs.j]\nwatch = "run"\ndata = "valid.csv"\nmetrics = ["accuracy", "cross_entropy"]')
    project.once()
    right = np.array([row[label] for row, label in zip(found, REVIEWS.values(), strict=True)])
    expected = {"accuracy": np.mean(right > 0.5), "cross_entropy": -np.log(right).mean()}
    assert dict(project.rows("SELECT metric, value FROM results")) == pytest.approx(expected, rel=1e-4)
