"""Models that write text: their losses, their answers, and how people get to read those."""

import json
import shutil
import subprocess
import sys

import pytest

import orchestrator
from tests.support import cases
from tests.support.project import Project

pytestmark = pytest.mark.slow
TRAINER = "with_text.py"
PRETRAINED = """
import json, sys, torch, transformers as hf
texts = ["Good morning.", "The cat sleeps on the warm roof.", "We left early, since the road over the hills is long."]
for name, kind, columns, start in (
    ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, ("source", "target"), "translate English to German: "),
    ("distilbert/distilgpt2", hf.AutoModelForCausalLM, ("prompt", "completion"), ""),
):
    try:
        model, tokeniser = kind.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    except OSError:
        sys.exit(77)
    job, answers = columns[0], []
    for each in (model, tokeniser):
        each.save_pretrained(f"{job}/final")
    for text in texts:
        prompt = tokeniser(start + text, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=12)[0]
        new = written if model.config.is_encoder_decoder else written[prompt.input_ids.shape[1] :]
        answers.append(tokeniser.decode(new, skip_special_tokens=True).strip())
    with open(f"{job}.json", "w") as file:
        json.dump([{columns[0]: start + text, columns[1]: answer} for text, answer in zip(texts, answers)], file)
"""


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("text") / "project") as project:
        yield project, cases.train_and_score(project, TRAINER)


def examples_of(project, evaluation):
    return orchestrator.examples(evaluation, config=project.root / "orchestrator.toml")


@pytest.mark.parametrize("name", cases.names_in(TRAINER))
def test_losses_are_the_trainers_and_answers_are_those_of_one_example_at_a_time(scored, name):
    project, expected = scored
    cases.check(project, name, expected[name])
    for id_, checkpoint in project.rows("SELECT id, checkpoint FROM evaluations WHERE job = ?", name):
        if "chrf" in expected[name].get("scores", {}).get(checkpoint, {}):
            answers = json.loads((project.root / f"{name}.{checkpoint}.json").read_text())
            assert examples_of(project, id_)["prediction"].tolist() == answers


def test_the_answers_can_be_read_and_those_that_were_cut_are_counted(scored):
    project, _ = scored
    rows = [json.loads(line) for line in (project.root / "completions.jsonl").read_text().splitlines()]
    last, first = "runs/completions@12", "runs/completions@6"
    found = examples_of(project, last)
    assert found["input"].tolist() == [row["prompt"] for row in rows]
    assert found["label"].tolist() == [row["completion"].strip() for row in rows]
    worst = json.loads(project.run("errors", last, "--json").stdout)["worst"][0]
    assert f"input      {worst['input']}\n  reference  {worst['label']}\n  answer" in project.run("errors", last).stdout
    assert "\n  B  " in project.run("compare", last, first, "--examples").stdout
    (row,) = (
        each
        for each in json.loads(project.run("compare", last, first, "--json").stdout)["metrics"]
        if each["metric"] == "chrf"
    )
    assert row["interval"]["low"] < row["a"] - row["b"] < row["interval"]["high"]

    never_ends = "runs/a_penalty_does_not_see_the_padding@best"
    cut = examples_of(project, never_ends)["is_cut"].sum()
    assert cut > 0
    assert f"{cut} of 21 answers were cut" in project.run("status").stdout
    project.run("report", "-o", "report.html")
    page = (project.root / "report.html").read_text()
    assert ("Answers as training goes on" in page, "<user>" in page, "<assistant>" in page) == (True, False, False)


def test_the_trainers_settings_are_hyperparameters(scored):
    project, _ = scored
    shown = dict(project.rows("SELECT name, value FROM hyperparameters WHERE run = 'runs/completions'"))
    assert [shown[name] for name in ("learning_rate", "seed", "lr_scheduler_type", "r")] == [0.02, 42, "linear", 2]


def test_init_finds_the_data_and_passes_over_the_base_and_an_export_is_a_folder(scored, project):
    trained, expected = scored
    project.environment |= cases.OFFLINE
    shutil.copytree(trained.root / "base", project.root / "base")
    shutil.copytree(trained.root / "runs/completions/checkpoint-12", project.root / "runs/a")
    shutil.copytree(trained.root / "runs/completions/checkpoint-6", project.root / "runs/a/checkpoint-6")
    shutil.copytree(trained.root / "runs/completions_that_the_trainer_cut_or_dropped", project.root / "runs/b")
    project.write("data/train.jsonl", "{}")
    shutil.copy(trained.root / "completions.jsonl", project.root / "data/validation.jsonl")
    written = project.run("init").stdout
    assert 'watch = "runs/*"\ndata = "data/validation.jsonl"\nmetrics = ["loss", "chrf", "exact_match"]' in written
    project.write(
        "own.py", "factory = lambda: lambda ctx: {'is_folder': (ctx.checkpoint / 'adapter_config.json').exists()}"
    )
    project.config(written + '[jobs.own]\nkind = "python"\nwatch = "runs/a"\nentry = "own.py:factory"')
    project.once()
    assert project.column("SELECT value FROM results WHERE job = 'own'") == [1, 1]
    # These adapters have two ranks, and took turns on one base.
    losses = project.column("SELECT value FROM results WHERE metric = 'loss'")
    names = ("completions", "completions_that_the_trainer_cut_or_dropped")
    own = [each["loss"] for name in names for each in expected[name]["scores"].values()]
    assert sorted(losses) == pytest.approx(sorted(own), rel=1e-4)
    (final,) = project.column("SELECT id FROM evaluations WHERE job = 'valid' AND checkpoint LIKE 'adapter%'")
    changes = json.loads(project.run("compare", "runs/b@6", "runs/b@12", "--examples", "--json").stdout)["examples"]
    assert changes["changed_examples"]
    assert all(row["prediction"] != row["prediction in B"] for row in changes["changed_examples"])
    assert "wrote ship and" in project.run("export", final, "-o", "ship").stderr


def test_pretrained_models_give_the_answers_of_one_example_at_a_time(project):
    project.environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    done = subprocess.run(
        [sys.executable, "-c", PRETRAINED], cwd=project.root, env=project.environment, capture_output=True
    )
    if done.returncode == 77:
        pytest.skip("t5-small and distilgpt2 cannot be downloaded here")
    assert done.returncode == 0, done.stderr
    keys = {"metrics": ["exact_match"], "generate": {"max_new_tokens": 12}, "best": False}
    project.config(
        "".join(cases.table(job, {"watch": job, "data": f"{job}.json"} | keys) for job in ("source", "prompt"))
    )
    project.once()
    assert project.column("SELECT value FROM results") == [1, 1]
    assert json.loads((project.root / "source.json").read_text())[0]["target"] == "Guten Morgen."
