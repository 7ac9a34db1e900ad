"""Models of a real size. The daemon and its peers take turns at each checkpoint, so a machine's moods hit all alike."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.rig import ROOT, Row, answer_of, at_most, deliver, faster, run_module, start_peer, warm_daemon
from orchestrator.core.processes import ONEDNN_ON


def _in_turns(parent: Path, model: str, data: str, *names: str) -> list[list[float]]:
    """The seconds for each checkpoint: ours, and then each peer's."""
    (folder := parent / model).mkdir()
    run_module("real_models", folder, model)
    first, *files = sorted(folder.glob("*.weights.h5"))
    keys = (
        f'model = "{ROOT}/benchmarks/real_models.py:{model}"\ndata = "{folder / data}"\nmetrics = ["loss", "accuracy"]'
    )
    with ExitStack() as running:
        project, peers = running.enter_context(warm_daemon(folder, keys, [first])), []
        for name in names:
            peer = start_peer(name, folder, model, 0, subprocess.DEVNULL, "real_peers", **ONEDNN_ON)
            peers.append(running.enter_context(peer))
            answer_of(peers[-1])
        seconds: list[list[float]] = [[] for _ in range(1 + len(peers))]
        for file in files:
            saved, _, finished = deliver(project, [file])
            seconds[0].append(finished - saved)
            ours = project.column("SELECT value FROM results ORDER BY step, metric DESC")[-2:]
            for name, peer, own in zip(names, peers, seconds[1:], strict=True):
                print(file, file=peer.stdin, flush=True)
                taken, scores = json.loads(answer_of(peer))
                np.testing.assert_allclose(ours[0], scores[0], rtol=1e-4, err_msg=f"the loss of {name} differs")
                np.testing.assert_allclose(ours[1], scores[1], atol=1e-3, err_msg=f"the accuracy of {name} differs")
                own.append(taken)
    shutil.rmtree(folder)
    return seconds


def _against_both(folder: Path, model: str, title: str, target: float) -> Iterator[Row]:
    ours, loop, limit = _in_turns(folder, model, "data.npz", "keras_loop", "openvino")
    yield faster(f"{title} checkpoint, against the Keras loop with oneDNN on", ours, loop, target)
    yield at_most(f"{title} checkpoint, against OpenVINO's forward pass", ours, limit, 1.6)


def resnet(folder: Path) -> Iterator[Row]:
    return _against_both(folder, "resnet", "ResNet-50", 1.15)


def mobilenet(folder: Path) -> Iterator[Row]:
    return _against_both(folder, "mobilenet", "MobileNetV2", 1.4)


def transformer(folder: Path) -> Iterator[Row]:
    return _against_both(folder, "transformer", "Transformer", 1.4)


def photos(folder: Path) -> Iterator[Row]:
    ours, theirs = _in_turns(folder, "photo_classifier", "photos", "image_loader")
    yield faster("5,000 JPEG files, against `image_dataset_from_directory` and `evaluate`", ours, theirs, 1)
