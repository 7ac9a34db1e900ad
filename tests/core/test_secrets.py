"""Each made-up secret holds the word "hush"."""

import json

import pytest

from orchestrator.checkpoints import sources
from orchestrator.checkpoints.run_settings import read_settings
from orchestrator.core import secrets
from orchestrator.execution.capture import Capture
from orchestrator.protocol.hyperparameters import Hyperparameters

NAMES = """
    password DB_PASSWORD dbPassword passphrase secret secret_key client_secret SecretAccessKey aws_session_token
    aws_access_key_id github_token hf_token hub_token use_auth_token token bot-token wandb_key WANDB_API_KEY
    apikey apiKey
    private_key openai_key slack_webhook webhook_url credentials authorization auth pwd db_pass sentry_dsn cookie
"""
SHAPES = [
    "https://bucket.example.invalid/valid.npz?X-Amz-Signature=hush",
    "https://account.example.invalid/valid.npz?sv=2024&sig=hush",
    "https://example.invalid/data?format=csv&access_token=hush",
    "postgresql://me:hush@example.invalid/db",
    "postgresql://me:a/hush@example.invalid/db",
    "https://hush@example.invalid/repo.git",
    "https://hooks.example.invalid/services/T0/B0/hush",
    "https://example.invalid/api/webhooks/1/hush",
    "https://example.invalid/bot123:hush/sendMessage",
    "python train.py --lr 0.1 --password hush --epochs 3",
    "python train.py --api-key=hush",
    "python train.py --token 'a hush b'",
    "HF_TOKEN=hush python train.py",
    "Server=x;AccountKey=hush;Port=1",
    "curl -H 'Authorization: Bearer hush' x",
    '{"api_key": "hush", "n": 1}',
    "hf_" + "hush" * 8,
    "sk-" + "hush" * 8,
    "-----BEGIN RSA PRIVATE KEY-----\nhush\n-----END RSA PRIVATE KEY-----",
    ["train.py", "--password", "hush", "--lr", "0.1"],
    ["lr=0.1", "db.password=hush"],
    [{"name": "HF_TOKEN", "value": "hush"}],
    [["Authorization", "Basic hush"]],
    ["train.py", "--password", "-hush9"],
    "Command '['false', '--password', 'hush']' returned non-zero exit status 1.",
    "Max retries exceeded with url: /services/T0/B0/hush (Caused by a timeout)",
    "Max retries exceeded with url: /x.npz?X-Amz-Signature=hush",
    "Using API key: hush",
    "api_key ............ hush",
    "│ api_key │ hush │",
    "api_key: str = 'hush'",
    "curl -u me:hush x",
    {"model_registry_token": "hush4f8a9c2e7b1d0e3f", "wandb_api": "hush4f8a9c2e7b1d0e3f1"},
    {"api_key": "hush-again", "logger": {"id": "hush-again"}},
]
HARMLESS = {
    "max_tokens": 512,
    "max_new_tokens": "64",
    "train_tokens": "10B",
    "tokenizer": "bert-base-uncased",
    "tokenizer_name": "gpt2",
    "pad_token": "<pad>",
    "eos_token": "END",
    "pad_token_id": 0,
    "hf_pad_token": "[PAD]",
    "use_cls_token": True,
    "token_type": "bpe",
    "num_key_value_heads": 8,
    "key_dim": 64,
    "label_key": "y",
    "checkpoint_key": "net",
    "keypoints": "coco",
    "author": "somebody",
    "bypass": "conv",
    "password_file": "/run/keys/db",
    "commit": "0123456789abcdef0123456789abcdef01234567",
    "data": "https://example.invalid/valid.csv?version=3",
    "image": "https://example.invalid:8080/a@2x.png",
    "task": "sk-learn",
    "prompt": "What is the key: A or B?",
    "argv": ["train.py", "--max-tokens", "512", "--use-auth-token", "--lr", "0.1"],
    "command": "python train.py --max_tokens=512 --label-key y",
    "columns": ["token", "label"],
    "model": "sk-learn-random-forest-baseline-v2",
    "secret_loss_weight": 1.5,
    "high_pass": "butter",
    "token": "char",
    "key": "image",
    "store": "abfss://container@account.example.invalid/data",
    "output": "KeyError: 'labels9' pass_rate=50% tokens_seen=1,234,567",
}


def assert_is_hidden(settings):
    stored = Hyperparameters(settings).without_secrets()
    assert "hush" not in stored.to_json() + json.dumps(Hyperparameters(settings).shown())
    assert stored.without_secrets() == stored
    assert stored.with_secrets_of(Hyperparameters(settings)).values == settings


@pytest.mark.parametrize("name", NAMES.split())
def test_a_secret_is_known_by_its_name_at_any_depth(name):
    assert_is_hidden({name: "hush1"})
    assert_is_hidden({"logger": [{"settings": {name: {"value": "hush1"}}}]})


@pytest.mark.parametrize("value", SHAPES, ids=str)
def test_a_secret_is_known_by_its_shape(value):
    assert_is_hidden({"extra": value})


def test_a_password_may_be_a_number():
    assert Hyperparameters({"password": 123456, "lr": 1}).shown() == {"lr": 1}


def test_settings_that_only_sound_like_secrets_stay():
    assert Hyperparameters(HARMLESS).shown() == HARMLESS


def test_the_rest_of_a_text_stays():
    assert secrets.hide_in_text("train --password x --lr 0.1") == "train --password [hidden] --lr 0.1"


def test_a_private_key_in_a_jobs_output_is_dropped_line_by_line():
    capture = Capture()
    capture.feed(b"-----BEGIN PRIVATE KEY-----\nhush+hush\nhush==\n-----END PRIVATE KEY-----\nall done\n")
    assert [line.message for line in capture.take(final=True)] == ["[hidden]", "all done"]


def test_a_builder_gets_the_old_settings_with_the_files_secrets():
    stored = Hyperparameters({"width": 4, "hf_token": "old"}).without_secrets()
    assert stored.with_secrets_of(Hyperparameters({"width": 8, "hf_token": "new"})).values == {
        "width": 4,
        "hf_token": "new",
    }


MERGES = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hparams.yaml", f"prompt: &p {'x' * 50_000}\nstages: [{', '.join(['*p'] * 500)}]"),
        ("hparams.yaml", MERGES),
        ("hparams.yaml", "a: &a [*a]"),
        ("hparams.yaml", "a: 0x" + "f" * 5000),
        ("params.json", json.dumps({"x" * 50_000: {str(n): n for n in range(500)}})),
        ("params.json", '{"a": ' * 900 + "1" + "}" * 900),
    ],
    ids=["aliases", "merges", "a loop", "a huge number", "a long name", "depth"],
)
def test_a_small_file_that_stands_for_too_much_is_passed_over(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    read = read_settings(sources.locate(tmp_path), None)
    assert read.found is None
    assert any(word in read.problem for word in ("expands", "nested", "digits"))
