"""The differential test for PyTorch and Flax, each in a process of its own.

`python -m tests.support.twins FRAMEWORK FIRST COUNT` tries those seeds, and fails on a wrong number or a refusal.
"""

import math
import os
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.backends.registry import JAX
from orchestrator.checkpoints.formats.base import TORCH
from orchestrator.core.usercode import load_callable
from orchestrator.execution.worker.frameworks import keep_others_from
from tests.support.answers import EXAMPLES, LENGTH, WIDTH, by_scikit_learn, draw, written_labels
from tests.support.inprocess import Scorer

SOURCES = {
    "torch": """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out, self.other = nn.Linear({width}, 6), nn.Linear(6, {columns}), nn.Linear(6, 1)

    def forward(self, x):
        hidden = self.hidden(x).tanh()
        y, ending = self.out(hidden), {ending!r}
        y = y.movedim(-1, 1) if {is_classes_first} else y
        axis = 1 if {is_classes_first} else -1
        if ending == "blend":
            return (y.sigmoid() + self.other(hidden).sigmoid().movedim(-1, axis)) / 2
        if "softmax" in ending:
            return y.log_softmax(axis) if ending == "log_softmax" else y.softmax(axis)
        return y.sigmoid() if "sigmoid" in ending else y.tanh() if ending == "tanh" else y

def save(folder, x):
    torch.save((model := Net()).state_dict(), folder / "m")
    outputs = model(torch.tensor(x))
    return (outputs.movedim(1, -1) if {is_classes_first} else outputs).detach().numpy()
""",
    "flax": """
import orbax.checkpoint as ocp
from flax import nnx

class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.hidden, self.out = nnx.Linear({width}, 6, rngs=rngs), nnx.Linear(6, {columns}, rngs=rngs)

    def __call__(self, x):
        y, ending = self.out(nnx.tanh(self.hidden(x))), {ending!r}
        if "softmax" in ending:
            return nnx.log_softmax(y) if ending == "log_softmax" else nnx.softmax(y)
        return nnx.sigmoid(y) if "sigmoid" in ending or ending == "blend" else nnx.tanh(y) if ending == "tanh" else y

def save(folder, x):
    ocp.PyTreeCheckpointer().save(folder / "m", nnx.state(model := Net(1)))
    return model(x)
""",
}


def try_one(framework, seed, folder):
    random = np.random.default_rng(seed)
    case = draw(random)
    # Neither framework passes a mask on, and neither has a loss that could name a void label.
    case = replace(case, loss=None, hiding=None if case.hiding == "mask" else case.hiding)
    is_exclusive = (
        case.task in ("binary", "multiclass") and case.columns > 1 and case.labels not in ("one-hot", "column")
    )
    is_classes_first = framework == "torch" and is_exclusive and case.weights != "positions"
    source = SOURCES[framework].format(width=WIDTH, is_classes_first=is_classes_first, **vars(case))
    (folder / "net.py").write_text(source)
    shape = (EXAMPLES, *{"examples": (), "tokens": (LENGTH,), "pixels": (LENGTH, 6)}[case.positions])
    x = random.normal(size=(*shape, WIDTH)).astype("float32") * 3
    outputs = np.asarray(load_callable("net.py:save", folder)(folder, x), float)
    if case.task in ("binary", "multiclass"):
        true = random.integers(max(2, case.columns), size=shape)
    else:
        true = (
            random.normal(size=outputs.shape) if case.task == "regression" else random.integers(2, size=outputs.shape)
        )
    counts = random.random(shape) > 0.2 if case.hiding else np.ones(shape, bool)
    weights = case.weights and random.uniform(0.2, 2, shape if case.weights == "positions" else EXAMPLES)
    spread = np.ones(shape) if weights is None else (np.ones(shape).T * weights.T).T
    right = by_scikit_learn(case, true[counts], outputs[counts], spread[counts])
    right = {name: value for name, value in right.items() if framework == "torch" or name.islower()}
    labels, keys = written_labels(case, true, ~counts)
    keys |= {"class_axis": -1} if case.task == "multilabel" else {}
    arrays = {"x": x, "y": labels} | ({} if weights is None else {"weight": weights})
    os.environ["TF_NUM_INTRAOP_THREADS"] = str(case.threads)
    keys |= {"model": "net.py:Net", "metrics": list(right), "batch_size": case.batch_size}
    found = Scorer(folder, arrays=arrays, backend=TORCH if framework == "torch" else JAX, **keys)("m")
    wrong = {
        key: (found[key], value)
        for key, value in right.items()
        if not math.isclose(found[key], value, rel_tol=2e-3, abs_tol=2e-4)
    }
    assert not wrong, f"ours and theirs are {wrong} for {case}"


def main(framework, first, count):
    warnings.simplefilter("ignore")
    keep_others_from(TORCH if framework == "torch" else JAX)
    problems = []
    for seed in range(int(first), int(first) + int(count)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                try_one(framework, seed, Path(folder))
            except Exception as error:
                problems.append(f"seed {seed}: {error!r} {draw(np.random.default_rng(seed))}")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
