import pytest

from orchestrator.checkpoints.steps import resolve_step, step_in_name


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("ckpt-10", 10),
        ("resnet50_epoch_03_v2.weights.h5", 3),
        ("net.99-0.65.hdf5", 99),
        ("model_12_lr1e-05.keras", 12),
        ("epoch2-step=300.keras", 300),
        ("agent200.ckpt", 200),
        ("00000123", 123),
        ("model4conv", None),
        ("model.h5", None),
        ("9" * 30, None),
    ],
)
def test_the_number_in_a_name(name, step):
    assert step_in_name(name) == step


@pytest.mark.parametrize(
    ("rule", "name", "stored", "expected"),
    [
        ("auto", "ckpt-2", 500, (500, "stored")),
        ("auto", "ckpt-2", 0, (2, "name")),
        ("auto", "best", 0, (0, "stored")),
        ("auto", "best", None, (None, "none")),
        ("name", "ckpt-2", 500, (2, "name")),
        ("stored", "ckpt-2", None, (None, "none")),
        (r"it(\d+)", "it7_of_9", 500, (7, "regex")),
        (r"it(\d+)", "other", 500, (None, "none")),
    ],
)
def test_rules(rule, name, stored, expected):
    assert resolve_step(rule, name, stored) == expected
