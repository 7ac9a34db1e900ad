"""Which back end runs a request."""

from orchestrator.checkpoints.formats import DEFAULT_BACKEND
from orchestrator.checkpoints.formats.base import KERAS_ON
from orchestrator.protocol.messages import Request


def backend_of(request: Request) -> str:
    """Returns the module that the checkpoint's format names, unless the job has Keras run on something else."""
    backend = request.checkpoint.backend or DEFAULT_BACKEND
    keras_backend = getattr(request.job, "keras_backend", None)
    return KERAS_ON[keras_backend] if keras_backend and backend == DEFAULT_BACKEND else backend
