"""For the tools that import a framework into their own process."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.processes import hide_accelerators, silenced_stderr, usable_cores, worker_environment
from orchestrator.core.usercode import located


@contextmanager
def on_the_cpu_and_quiet() -> Iterator[None]:
    """Without a GPU, and without the framework's start-up noise."""
    os.environ.update(worker_environment(usable_cores()))
    hide_accelerators()
    sys.dont_write_bytecode = True
    try:
        with silenced_stderr():
            yield
    except OrchestratorError:
        raise
    except Exception as error:
        raise OrchestratorError(f"cannot read the checkpoint: {located(error)}") from error
