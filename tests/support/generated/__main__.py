"""The differential test for Lightning modules, adapters and agents, each against its library's own evaluation.

`python -m tests.support.generated KIND FIRST COUNT` tries those seeds and prints the counts. It fails on a wrong
number, and on a refusal whose advice does not lead to the right one.
"""

import json
import logging
import math
import os
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import numpy as np

from orchestrator.checkpoints.formats.base import TORCH
from orchestrator.core.errors import EvaluationError, JobError
from orchestrator.execution.worker.frameworks import keep_others_from
from tests.support.cases import OFFLINE
from tests.support.inprocess import Scorer


def try_one(library, seed, folder):
    """Returns "right" or "refused". A case's `remedy` is the key that its refusal must name, and the keys to set."""
    random = np.random.default_rng(seed)
    choices = {name: options[random.integers(len(options))] for name, options in library.CHOICES.items()}
    try:
        path, keys, right, remedy = library.write(folder, random, **choices)
        outcome = "right"
        try:
            found = Scorer(folder, backend=library.BACKEND, **keys)(path)
        except (JobError, EvaluationError) as refusal:
            if not remedy or remedy[0] not in str(refusal):
                raise
            outcome, found = "refused", Scorer(folder, backend=library.BACKEND, **keys | remedy[1])(path)
        for metric, value in right.items():
            assert math.isclose(found[metric], value, rel_tol=1e-3, abs_tol=1e-4), (metric, found[metric], value)
    except Exception as error:
        print(f"seed {seed}: {error!r} {choices}", file=sys.stderr)
        return "wrong"
    return outcome


def main(kind, first, count):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.update(OFFLINE, TF_NUM_INTRAOP_THREADS="1")
    keep_others_from(TORCH)
    library, outcomes = import_module(f"{__package__}.{kind}"), Counter()
    for seed in range(int(first), int(first) + int(count)):
        sys.modules["torch"].manual_seed(seed)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            outcomes[try_one(library, seed, Path(folder))] += 1
        sys.modules.pop("made", None)
    print(json.dumps(outcomes))
    sys.exit(outcomes["wrong"] > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
