"""For the tools that import TensorFlow into their own process."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.errors import OrchestratorError
from orchestrator.processes import hide_gpus, usable_cores, worker_environment
from orchestrator.usercode import located


@contextmanager
def cpu_only_tensorflow() -> Iterator[None]:
    """Without a GPU, and without TensorFlow's start-up noise."""
    os.environ.update(worker_environment(usable_cores()))
    hide_gpus()
    sys.dont_write_bytecode = True
    sys.stderr.flush()
    saved = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    except OrchestratorError:
        raise
    except Exception as error:
        raise OrchestratorError(f"cannot read the checkpoint: {located(error)}") from error
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)
