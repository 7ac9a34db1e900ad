"""Runs the real command, and kills it just before one of its changes to a file."""

import subprocess
import sys

_SCRIPT = """
import os, signal, sys
left, part = int(sys.argv.pop(1)), sys.argv.pop(1)
CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}

def count(event, values):
    global left
    is_write = event == "open" and values[2] & (os.O_WRONLY | os.O_RDWR)
    if (event in CHANGES or is_write) and part in str(values[0]) and "__pycache__" not in str(values[0]):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
from orchestrator.cli import main
main()
"""


def run_killed(project, change, *arguments, part=""):
    """Returns whether it was killed. Only changes to paths that hold `part` count, from 1."""
    command = [sys.executable, "-c", _SCRIPT, str(change), part, *map(str, arguments)]
    done = subprocess.run(command, cwd=project.root, env=project.environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode == -9
