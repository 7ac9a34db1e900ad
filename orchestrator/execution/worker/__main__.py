"""Starts a fork server, with the arguments that `ForkServer` passes."""

import sys

from orchestrator.execution.worker.forking import serve

serve(descriptor=int(sys.argv[1]), nice=int(sys.argv[2]), backend=sys.argv[3] or None)
