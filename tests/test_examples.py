"""The jobs in `jobs/`, and every block of code in the manual, run as they stand."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from orchestrator.config.jobs import KINDS
from orchestrator.config.schema import Settings
from tests.support.project import ROOT, Project, wait_for
from tests.support.servers import Bucket

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TRAIN = """
import cartpole, digits, numpy, ocr, pathlib, pendulum, queues, retrieval, reverse, sevens
digits.train("runs/digits", 3)
sevens.train("runs/sevens", 4)
cartpole.train("runs/cartpole", 400, 2)
pendulum.train("runs/pendulum", 2)
reverse.train("runs/reverse", 2)
ocr.train("runs/ocr", 3)
queues.train("runs/queues")
retrieval.train("runs/retrieval", 2)
for filters in (4, 8):
    (run := pathlib.Path(f"../sweep/f{filters}")).mkdir(parents=True)
    (run / "params.json").write_text(f'{{"filters": {filters}}}')
    digits.build(filters).save_weights(run / "1.weights.h5")
numpy.savez("../data/valid.npz", **dict(zip("xy", digits.validation())))
"""
TRAIN_WITH_TORCH = """
import moods, pathlib, torch_digits
torch_digits.train(pathlib.Path("runs/torch_digits"), 3)
moods.train(pathlib.Path("runs/moods"))
"""
OWN_REWARDS = """
import json, sys, stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
agent = (sb3.PPO if "ppo" in sys.argv[1] else sb3.A2C).load(sys.argv[1])
rewards = [evaluate_policy(agent, make_vec_env("CartPole-v1", seed=seed), 1)[0] for seed in range(10)]
with open("rewards.json", "w") as file:
    json.dump(rewards, file)
"""
FETCH_DISTILGPT2 = "import transformers; transformers.pipeline('text-generation', 'distilbert/distilgpt2')"
OWN_MATCHES = """
import json, peft, transformers
model = peft.AutoPeftModelForCausalLM.from_pretrained("ship/checkpoint-30")
tokeniser = transformers.AutoTokenizer.from_pretrained("ship/checkpoint-30")
matches = []
for row in map(json.loads, open("data/test.jsonl")):
    written = model.generate(**tokeniser(row["prompt"], return_tensors="pt"), max_new_tokens=7, do_sample=False)
    matches.append(tokeniser.decode(written[0], skip_special_tokens=True) == row["prompt"] + row["completion"])
with open("matches.json", "w") as file:
    json.dump(matches, file)
"""


def code_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def blocks(language):
    found = ((page, code_in(page, language)) for page in PAGES if page != TUTORIAL)
    return [pytest.param(code, id=f"{page.stem}-{index}") for page, codes in found for index, code in enumerate(codes)]


def python(project, *arguments, folder=""):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=project.root / folder, env=project.environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def trained(shared_project):
    project, root = shared_project, shared_project.root
    shutil.copytree(ROOT / "jobs", root / "jobs", ignore=shutil.ignore_patterns("runs", ".*"))
    (root / "data").mkdir()
    python(project, "-c", TRAIN, folder="jobs")
    python(project, "-c", TRAIN_WITH_TORCH, folder="jobs")
    for run in ("torch_digits", "moods"):
        shutil.copytree(root / "jobs/runs" / run, root / "others" / run)
    shutil.copy(root / "jobs/runs/moods.csv", root / "data")
    for run, place in (("digits", "runs"), ("cartpole", "agents"), ("queues", "graphs")):
        shutil.copytree(root / "jobs/runs" / run, root / place / run)
    for block in blocks("python"):
        if name := re.match(r"# (\w+\.py)\n", block.values[0]):
            project.write(name[1], block.values[0])
    project.run("start", "--once", "--config", "jobs/examples.toml", "--state-dir", project.state)
    return project


@pytest.fixture(scope="module")
def bucket(trained, port_of):
    with closing(Bucket("s3", port_of("s3"))) as made:
        for path in (trained.root / "data/valid.npz", *(trained.root / "runs/digits").glob("*.keras")):
            made.put(str(path.relative_to(trained.root)), path.read_bytes())
        trained.environment |= made.environment
        yield made


@pytest.mark.slow
def test_the_hook_for_a_trainer_on_another_machine_leaves_its_object(trained, bucket):
    event = json.dumps({"run": f"{bucket.url}/runs/digits", "reason": "flat"})
    options = {"cwd": trained.root, "env": trained.environment, "text": True}
    subprocess.run([sys.executable, "stop_remote.py"], input=event, check=True, **options)
    assert ("PUT", f"/{bucket.name}/runs/digits/STOP") in [each[:2] for each in bucket.gate.passed]


@pytest.mark.slow
def test_every_example_job_scores_its_model(trained):
    latest = {
        (job, dataset, metric): value
        for job, dataset, metric, value in trained.rows("SELECT job, dataset, metric, value FROM latest")
    }
    assert trained.column("SELECT DISTINCT state FROM evaluations") == ["done"]
    assert trained.column("SELECT message FROM logs WHERE level IN ('warning', 'error')") == []
    assert latest["sevens", "valid_pos", "accuracy"] > 0.7 < latest["sevens", "valid_neg", "accuracy"]
    assert latest["cartpole", "default", "reward_mean"] >= 8
    assert -2000 < latest["pendulum", "default", "reward_mean"] < 0
    assert latest["reverse", "default", "chrf"] > 20
    assert latest["ocr", "default", "label_error_rate"] < 0.5
    assert latest["torch_digits", "default", "accuracy"] > 0.8 < latest["moods", "default", "accuracy"]
    assert latest["queues", "default", "accuracy"] > 0.85
    assert latest["noise", "default", "accuracy_at_0.1"] > latest["noise", "default", "accuracy_at_0.3"] > 0.5
    assert latest["retrieval", "default", "reciprocal_rank"] > latest["retrieval", "default", "hit"] > 0.8
    assert trained.rows("SELECT low < value AND value < high FROM leaderboard WHERE job = 'retrieval'") == [(1,)]
    assert latest["file_size", "default", "megabytes"] > 0


def with_own_job_names(block):
    return block.values[0].replace("[jobs.", f"[jobs.{block.id}-")


def settings_of(block):
    return block.values[0].partition("[jobs.")[0].strip()


@pytest.mark.slow
@pytest.mark.parametrize("settings", dict.fromkeys(map(settings_of, blocks("toml"))), ids=lambda text: text[15:21])
def test_each_config_in_the_manual_runs(trained, bucket, settings, tmp_path, port_of):
    """Those with the same settings for the daemon share one, since starting it takes longer than their work."""
    alike = [with_own_job_names(block) for block in blocks("toml") if settings_of(block) == settings]
    config = "\n".join([settings, *(each.removeprefix(settings) for each in alike)]).replace(
        "s3://my-bucket", bucket.url
    )
    if "mlflow" in config:
        config = config.replace("localhost:5000", f"127.0.0.1:{port_of('mlflow')}")
    trained.config(config)
    trained.run("start", "--once", "--state-dir", tmp_path)
    counts = "SELECT count(DISTINCT job), (SELECT count(*) FROM logs WHERE level = 'warning') FROM results"
    found = trained.run("query", counts, "--format", "csv", "--state-dir", tmp_path).stdout.splitlines()[1]
    assert found == f"{config.count('[jobs.')},0"


@pytest.mark.slow
@pytest.mark.parametrize("code", [block for block in blocks("python") if not block.values[0].startswith("# ")])
def test_each_program_in_the_manual_runs(trained, code):
    python(trained, "-c", code)


@pytest.mark.slow
def test_the_tutorial_can_be_followed(project):
    project.config(*code_in(TUTORIAL, "toml"))
    project.write("train.py", *code_in(TUTORIAL, "python"))
    environment = project.environment | {"PATH": f"{Path(sys.executable).parent}:{project.environment['PATH']}"}
    _installing, training, *choosing = code_in(TUTORIAL, "sh")

    def follow(script):
        done = subprocess.run(["sh", "-ec", script], cwd=project.root, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    follow(training)
    project.await_count(40)
    assert "A is better" in follow("".join(choosing))
    card = json.loads((project.root / "ship/card.json").read_text())
    shipped = keras.models.load_model(project.root / "ship" / card["checkpoint"])

    def accuracy(name):
        data = np.load(project.root / name)
        return pytest.approx(np.mean(shipped.predict(data["x"], verbose=0).argmax(1) == data["y"]))

    assert project.column("SELECT max(value) FROM results WHERE metric = 'accuracy'") == [accuracy("valid.npz")]
    assert card["test"]["scores"]["accuracy"]["value"] == accuracy("test.npz")
    assert "data:image/png" in (project.root / "report.html").read_text()


@pytest.mark.slow
def test_the_study_can_be_followed_and_its_rewards_are_the_librarys(project):
    guide = ROOT / "docs/guides/studies.md"
    project.write("train_agents.py", code_in(guide, "python")[0])
    project.environment["PATH"] = f"{Path(sys.executable).parent}:{project.environment['PATH']}"
    script = "".join(code_in(guide, "sh"))
    done = subprocess.run(
        ["sh", "-ec", script], cwd=project.root, env=project.environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Which setting is better?" in done.stdout
    assert project.rows("SELECT setting, runs FROM settings ORDER BY 1") == [("agents/a2c", 3), ("agents/ppo", 3)]
    ((run, checkpoint, winner),) = project.rows("SELECT run, checkpoint, evaluation_id FROM leaderboard WHERE rank = 1")
    rewards = project.column("SELECT reward FROM episodes WHERE evaluation_id = ? ORDER BY seed", winner)
    python(project, "-c", OWN_REWARDS, f"{run}/{checkpoint}")
    assert rewards == json.loads((project.root / "rewards.json").read_text())
    assert f"seed {np.argmin(rewards)}, reward {min(rewards):g} " in done.stdout
    with Image.open(project.root / "worst.gif") as replay, Image.open(project.root / "study.png") as plot:
        assert (replay.n_frames > 5, plot.format) == (True, "PNG")


@pytest.mark.parametrize("sql", blocks("sql"))
def test_each_query_in_the_manual_gives_rows(queryable, sql):
    assert queryable.rows(sql)


@pytest.fixture(scope="module")
def queryable(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("queries") / "project") as project:
        project.toy_config('retries = 0\nbest = { metric = "reward_mean" }')
        for step in range(3):
            project.save(
                step, do="scores.update(accuracy=1 / ctx.step, loss=1); [ctx.episode(s, 1, seed=s) for s in (1, 2)]"
            )
        project.write("run/metrics.csv", "step,val_loss\n1,1\n2,1\n")
        project.once(status=1)
        yield project


def test_every_key_is_in_the_manual_and_every_link_leads_somewhere():
    text = "".join(page.read_text() for page in PAGES)
    assert [
        key
        for key in (*(key for kind in KINDS.values() for key in kind.model_fields), *Settings.model_fields)
        if f"`{key}`" not in text
    ] == []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert path.exists()
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@pytest.mark.slow
@pytest.mark.parametrize("is_warned", [False, True])
def test_the_slurm_script_lets_its_trainer_end_and_passes_on_its_status(project, is_warned):
    (script,) = (code for code in code_in(ROOT / "docs/guides/running.md", "sh") if "#SBATCH" in code)
    trainer = """
        import os, pathlib, time
        pathlib.Path("began").touch()
        while not os.path.exists("go on"):
            time.sleep(0.01)
        raise SystemExit(3)
    """
    project.write("train.py", trainer)
    project.toy_config()
    project.environment["PATH"] = f"{Path(sys.executable).parent}:{project.environment['PATH']}"
    job = project.spawn("bash", project.write("job.sh", script))
    wait_for((project.root / "began").exists)
    if is_warned:
        job.terminate()
    project.write("go on", "")
    assert (job.wait(90), project.processes()) == (3, [])


@pytest.mark.slow
def test_the_fine_tune_can_be_followed_and_its_adapter_loads(project):
    guide = ROOT / "docs/guides/text.md"
    project.environment["PATH"] = f"{Path(sys.executable).parent}:{project.environment['PATH']}"
    project.environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    options = {"cwd": project.root, "env": project.environment, "capture_output": True, "text": True}
    if subprocess.run([sys.executable, "-c", FETCH_DISTILGPT2], **options).returncode:
        pytest.skip("distilgpt2 cannot be downloaded here")
    project.write("tune.py", code_in(guide, "python")[0])
    done = subprocess.run(["sh", "-ec", "".join(code_in(guide, "sh"))], **options)
    assert done.returncode == 0, done.stderr
    assert "wrote ship/checkpoint-30 " in done.stderr
    python(project, "-c", OWN_MATCHES)
    card = json.loads((project.root / "ship/card.json").read_text())
    own = json.loads((project.root / "matches.json").read_text())
    assert card["test"]["scores"]["exact_match"]["value"] == pytest.approx(np.mean(own))
    assert np.mean(own) > 0.2
