"""Prepares this process for the tools that import a framework into it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.processes import hide_accelerators, silenced_stderr, usable_cores, worker_environment
from orchestrator.core.usercode import describe_with_location


@contextmanager
def on_the_cpu_and_quiet() -> Iterator[None]:
    """Hides the accelerators, and silences the framework's start-up noise inside the block.

    Any error from the block is raised as an OrchestratorError that says that the checkpoint cannot be read.
    """
    os.environ.update(worker_environment(usable_cores()))
    hide_accelerators()
    sys.dont_write_bytecode = True
    try:
        with silenced_stderr():
            yield
    except OrchestratorError:
        raise
    except Exception as error:
        raise OrchestratorError(f"cannot read the checkpoint: {describe_with_location(error)}") from error
