"""Keeps processes off accelerators and within their cores, and kills them together with their descendants."""

import math
import os
import platform
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from orchestrator.core.files.drafts import draft_in

NO_ACCELERATORS = {
    # NVIDIA and AMD.
    "CUDA_VISIBLE_DEVICES": "-1",
    "NVIDIA_VISIBLE_DEVICES": "void",
    "HIP_VISIBLE_DEVICES": "-1",
    "ROCR_VISIBLE_DEVICES": "-1",
    # TPUs. TensorFlow's builds for them take the device as they are imported.
    "TPU_LOAD_LIBRARY": "0",
    "TPU_VISIBLE_CHIPS": "",
    "TPU_VISIBLE_DEVICES": "",
    # Intel's GPUs and Gaudi, Ascend, Cambricon, Moore Threads, DirectML, and AWS's Neuron.
    "ONEAPI_DEVICE_SELECTOR": "*:cpu",
    "HABANA_VISIBLE_DEVICES": "none",
    "HABANA_VISIBLE_MODULES": "-1",
    "ASCEND_RT_VISIBLE_DEVICES": "-1",
    "MLU_VISIBLE_DEVICES": "-1",
    "MUSA_VISIBLE_DEVICES": "-1",
    "DML_VISIBLE_DEVICES": "-1",
    "NEURON_RT_VISIBLE_CORES": "-1",
    # The frameworks' own choice, which also holds for devices that are not named above.
    "JAX_PLATFORMS": "cpu",
    "PJRT_DEVICE": "CPU",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "ACCELERATE_USE_CPU": "true",
    "KERAS_TORCH_DEVICE": "cpu",
}
# TensorFlow leaves oneDNN off on many x86 processors, where it doubles the speed of convolutions.
ONEDNN_ON = {"TF_ENABLE_ONEDNN_OPTS": "1"} if platform.machine() == "x86_64" else {}
_THREAD_VARIABLES = (
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "PJRT_NPROC",
)


def _cgroup_quotas(root: Path, membership: Path) -> Iterator[float]:
    """Yields each CPU quota that binds this process, as a number of cores."""
    groups = [""]
    with suppress(OSError):
        groups += [line.split(":", 2)[2] for line in membership.read_text().splitlines()]
    # A quota on any ancestor binds too.
    with_ancestors = {parent for name in groups for parent in (Path(name), *Path(name).parents)}
    for group in with_ancestors:
        relative = str(group).lstrip("/")
        # Version 2 of cgroups has both numbers in one file.
        with suppress(OSError, ValueError):
            quota, period = (root / relative / "cpu.max").read_text().split()
            yield int(quota) / int(period)
        # Version 1 has a file for each.
        with suppress(OSError, ValueError):
            folder = root / "cpu" / relative
            allowed = int((folder / "cpu.cfs_quota_us").read_text())
            if allowed > 0:
                yield allowed / int((folder / "cpu.cfs_period_us").read_text())


def usable_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Returns how many cores this process may use, by its affinity and the quotas of its cgroups."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    return max(1, math.floor(min([cores, *_cgroup_quotas(root, membership)])))


def worker_environment(threads: int) -> dict[str, str]:
    """Returns the environment for a worker: ours, with no accelerators and this many threads."""
    return {
        "TF_CPP_MIN_LOG_LEVEL": "2",
        **ONEDNN_ON,
        **os.environ,
        **NO_ACCELERATORS,
        **dict.fromkeys(_THREAD_VARIABLES, str(threads)),
        # With it, oneDNN would go on using the first checkpoint's weights.
        "TF_ONEDNN_ASSUME_FROZEN_WEIGHTS": "0",
        # Workers open only our own copies, and shared file systems often have no locks.
        "HDF5_USE_FILE_LOCKING": "FALSE",
        "KERAS_BACKEND": "tensorflow",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONUNBUFFERED": "1",
    }


def prefer_for_oom_kill() -> None:
    """Has the kernel kill this process and its children first when memory runs out.

    Otherwise it would choose a trainer, which is usually larger.
    """
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def own_threads() -> int:
    """Returns how many threads this worker was given."""
    return int(os.environ.get("TF_NUM_INTRAOP_THREADS", 1))


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def end_group(leader: int) -> None:
    """Kills a process group that we started, and those of its descendants that left the group."""
    for process in descendants(leader):
        with suppress(psutil.Error):
            process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def describe_exit(status: int | None) -> str:
    """Says how a process ended, in words that can follow "it". A negative status stands for a signal."""
    if status is None:
        return "ended unexpectedly"
    if status >= 0:
        return f"exited with status {status}"
    with suppress(ValueError):
        return f"was killed by signal {-status} ({signal.Signals(-status).name})"
    return f"was killed by signal {-status}"


@contextmanager
def silenced_stderr() -> Iterator[None]:
    """Discards all that is written to standard error inside the block, even by native code."""
    sys.stderr.flush()
    saved = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)


def hide_accelerators() -> None:
    """Hides all accelerators from this process, in a way that `os.environ` cannot undo.

    A training script that is imported for its model often picks a GPU as its first act.
    """

    class Guarded(os._Environ):
        """An environment in which the variables that hide accelerators keep their values."""

        def __setitem__(self, key: str, value: str) -> None:
            super().__setitem__(key, NO_ACCELERATORS.get(key, value))

        def __delitem__(self, key: str) -> None:
            if key not in NO_ACCELERATORS:
                super().__delitem__(key)

        def clear(self) -> None:
            for key in list(self):
                del self[key]

    os.environ.update(NO_ACCELERATORS)
    os.environ.__class__ = Guarded
    # This also starts CUDA's driver while it sees no device, and hides plug-ins that ignore the variables.
    if tensorflow := sys.modules.get("tensorflow"):
        with silenced_stderr():  # It reports the driver's refusal as an error.
            tensorflow.config.set_visible_devices(tensorflow.config.list_physical_devices("CPU"))


def temporary_folder(scratch: Path, pid: int) -> Path:
    """Returns the path of a worker's temporary folder.

    It depends on the host too, since the folders of a cluster's machines lie side by side.
    """
    return draft_in(scratch, f"{socket.gethostname()} {pid}")
