"""Runs an existing script, without a shell, in the worker's own process group and environment."""

import json
import os
import re
import select
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from orchestrator.config.jobs import CommandJob
from orchestrator.core.errors import CrashError, EvaluationError, JobError, short_list
from orchestrator.core.paths import absolute
from orchestrator.core.processes import describe_exit
from orchestrator.evaluation.kinds import Evaluator
from orchestrator.evaluation.returned import add_scores
from orchestrator.runtime.attempt import Attempt

_STDOUT_TAIL_BYTES = 4_000_000
_STDERR_TAIL_BYTES = 2_000
_DECODER = json.JSONDecoder()
_FIRST_WINDOW = 256
# The error in a word that a window cuts, such as `-Infinity` or an escape, is put at that word's start.
_LONGEST_WORD = 16


def _parse_object_at(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    """Returns the JSON object that starts there, or None if there is none, and the position where parsing ended.

    An error takes as long to make as the text is long, so it parses a window, which is widened while it is too short.
    """
    length = _FIRST_WINDOW
    while True:
        window = text[start : start + length]
        try:
            found, end = _DECODER.raw_decode(window)
            return found, start + end
        except json.JSONDecodeError as error:
            may_be_cut = error.pos > length - _LONGEST_WORD or error.msg.startswith("Unterminated string")
            if not may_be_cut or start + length >= len(text):
                return None, start + error.pos
        length *= 4


def last_json_object(text: str) -> dict[str, Any] | None:
    """Returns the last JSON object in the text, or None if there is none or it is cut short."""
    end_of_text = len(text.rstrip())
    last = None
    position = 0
    for opening in re.finditer(r'\{\s*["}]', text):
        if opening.start() < position:
            continue
        try:
            found, position = _parse_object_at(text, opening.start())
        except RecursionError:
            return None
        # An object that was cut short must not let an earlier one pass for the result.
        if found is not None or position >= end_of_text:
            last = found
    return last


def _run(arguments: list[str], environment: dict[str, str]) -> tuple[int, str, str]:
    """Runs the command and passes its output on to the log. Returns its status and the ends of stdout and stderr."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, env=environment, **pipes) as process:  # type: ignore[call-overload]
        out = process.stdout.fileno()
        err = process.stderr.fileno()
        tails = {out: bytearray(), err: bytearray()}
        tail_bytes = {out: _STDOUT_TAIL_BYTES, err: _STDERR_TAIL_BYTES}
        still_open = [out, err]
        while still_open:
            ready, _, _ = select.select(still_open, [], [], 0.2)
            # A child that the script left behind may hold the pipes open.
            if not ready and process.poll() is not None:
                break
            for descriptor in ready:
                chunk = os.read(descriptor, 1 << 16)
                if not chunk:
                    still_open.remove(descriptor)
                sys.stdout.buffer.write(chunk)
                tails[descriptor] += chunk
                del tails[descriptor][: -tail_bytes[descriptor]]
    return process.returncode, tails[out].decode(errors="replace"), tails[err].decode(errors="replace")


def _require_program(command: list[str], search_path: str, base: Path) -> None:
    """Raises JobError if the program, or the script that is its first argument, does not exist."""
    if shutil.which(command[0], path=search_path) is None:
        raise JobError(f"the program {command[0]!r} was not found or is not executable; correct `command`")
    if len(command) > 1 and re.fullmatch(r"[^{\s]+\.(py|sh)", command[1]):
        script = absolute(command[1], base)
        if not script.exists():
            raise JobError(f"{script} does not exist; create it or correct `command`")


def _fill_placeholders(command: list[str], attempt: Attempt) -> list[str]:
    """Returns the command with `{checkpoint}` and the like replaced. Other braces stay as they are."""
    request = attempt.request
    values = {
        "checkpoint": request.checkpoint.path,
        "step": "" if request.step is None else request.step,
        "run": request.run,
        "artifacts": request.artifacts,
        "seed": request.seed,
    }
    return [re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), text) for text in command]


def _exit_error(status: int, stderr: str) -> JobError | CrashError:
    """Returns the error for a failed command. A script that cannot even start holds the job."""
    last_line = stderr.strip().rpartition("\n")[2]
    message = f"the command {describe_exit(status)}: {last_line}".removesuffix(": ")
    if last_line.startswith(("ModuleNotFoundError", "ImportError", "SyntaxError")):
        return JobError(message)
    return CrashError(message)


def _add_printed_scores(stdout: str, attempt: Attempt) -> None:
    """Adds the numbers in the command's last JSON object to the result. Raises EvaluationError if there are none."""
    printed = last_json_object(stdout)
    if printed is None:
        raise EvaluationError(
            'the command printed no JSON object; end its standard output with one, as in {"accuracy": 0.9}'
        )
    numbers = {name: value for name, value in printed.items() if isinstance(value, int | float)}
    if not numbers:
        raise EvaluationError(f"the command's last JSON object holds no number: {json.dumps(printed):.100}")
    if others := printed.keys() - numbers.keys():
        attempt.log(f"not recorded, because they are not numbers: {short_list(sorted(others))}", "warning")
    add_scores(attempt.result, numbers)


def factory(job: CommandJob, base: Path, _backend: str) -> Evaluator:
    # Our own folder comes last, so that `python` is the user's own where there is one.
    search_path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    _require_program(job.command, search_path, base)

    def evaluate(attempt: Attempt) -> None:
        attempt.request.artifacts.mkdir(parents=True, exist_ok=True)
        arguments = _fill_placeholders(job.command, attempt)
        status, stdout, stderr = _run(arguments, {**os.environ, "PATH": search_path})
        if status:
            raise _exit_error(status, stderr)
        _add_printed_scores(stdout, attempt)

    return evaluate
