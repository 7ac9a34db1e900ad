"""Generation through the whole daemon, against the library's own `generate`. The two take turns."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.rig import REPEATS, Row, answer_of, deliver, faster, run_module, start_peer, warm_daemon

# Two tokens may tie within rounding, and the answers then part.
_LEAST_SHARE_OF_EQUAL_ANSWERS = 0.97


def _against_generate(parent: Path, model: str) -> Iterator[Row]:
    folder = parent / model
    folder.mkdir()
    with ExitStack() as running:
        peer = start_peer("generate", folder, model, 0, module="text_peer", HF_HUB_DISABLE_TELEMETRY="1")
        running.enter_context(peer)
        found = json.loads(answer_of(peer))
        keys = f'data = "{folder}/data.json"\nmetrics = ["exact_match", "chrf"]\n'
        keys += f"generate = {{ max_new_tokens = {found['most_tokens']} }}"
        project = running.enter_context(warm_daemon(folder, keys, [folder / "model"]))
        ours, batched = [], []
        for _repeat in range(REPEATS):
            saved, _, finished = deliver(project, [folder / "model"])
            ours.append(finished - saved)
            print(file=peer.stdin, flush=True)
            batched.append(float(answer_of(peer)))
        (equal,) = project.column("SELECT min(value) FROM results WHERE metric = 'exact_match'")
    assert equal >= _LEAST_SHARE_OF_EQUAL_ANSWERS, f"only {equal:.0%} of the answers are those of `generate`"
    yield faster(f"{model} checkpoint, against `generate` one prompt at a time", ours, [found["alone"]], 3)
    yield faster(f"{model} checkpoint, against `generate` in batches of {found['size']}", ours, batched, 1.3)


def t5(folder: Path) -> Iterator[Row]:
    return _against_generate(folder, "t5-small")


def gpt2(folder: Path) -> Iterator[Row]:
    return _against_generate(folder, "distilgpt2")


def sizes(parent: Path) -> Iterator[Row]:
    """Times adapters on bases of several sizes, once the worker holds the base."""
    for size in ("135M", "500M", "1.2B"):
        folder = parent / size
        run_module("text_sizes", folder, size, HF_HUB_DISABLE_TELEMETRY="1")
        keys = f'data = "{folder}/data.json"\nmetrics = ["loss", "chrf"]\ngenerate = {{ max_new_tokens = 32 }}'
        with warm_daemon(folder, keys, [folder / "adapter"]) as project:
            saved, _, finished = deliver(project, [folder / "adapter"])
            (peak,) = project.column("SELECT max(peak_rss_mb) FROM phases")
        shutil.rmtree(folder)
        yield Row(
            f"64 answers from an adapter on {size} weights",
            f"{finished - saved:.0f} s",
            "",
            f"{peak / 1000:.1f} GB",
            "",
            None,
        )
