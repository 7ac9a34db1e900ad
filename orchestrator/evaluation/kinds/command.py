"""An existing script, run without a shell in the worker's own process group and environment."""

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


def last_json_object(text: str) -> dict[str, Any] | None:
    decoder, found, position = json.JSONDecoder(), None, 0
    for opening in re.finditer(r'\{\s*["}]', text):
        if opening.start() >= position:
            try:
                found, position = decoder.raw_decode(text, opening.start())
            except json.JSONDecodeError as error:
                # An object that was cut short must not let an earlier one pass for the result.
                found, position = None if error.pos >= len(text.rstrip()) else found, error.pos
            except RecursionError:
                return None
    return found


def _run(arguments: list[str], environment: dict[str, str]) -> tuple[int, str, str]:
    """Passes all output on to the log, and keeps the end of each stream."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, env=environment, **pipes) as process:  # type: ignore[call-overload]
        out, err = process.stdout.fileno(), process.stderr.fileno()
        tails, still_open = {out: bytearray(), err: bytearray()}, [out, err]
        # A child that the script left behind may hold the pipes open.
        while still_open and ((ready := select.select(still_open, [], [], 0.2)[0]) or process.poll() is None):
            for descriptor in ready:
                if not (chunk := os.read(descriptor, 1 << 16)):
                    still_open.remove(descriptor)
                sys.stdout.buffer.write(chunk)
                tails[descriptor] += chunk
                del tails[descriptor][: -(_STDOUT_TAIL_BYTES if descriptor == out else _STDERR_TAIL_BYTES)]
    return process.returncode, tails[out].decode(errors="replace"), tails[err].decode(errors="replace")


def factory(job: CommandJob, base: Path, _backend: str) -> Evaluator:
    # Last, so that `python` is the user's own where there is one.
    search_path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    if shutil.which(job.command[0], path=search_path) is None:
        raise JobError(f"the program {job.command[0]!r} was not found or is not executable; correct `command`")
    for script in (argument for argument in job.command[1:2] if re.fullmatch(r"[^{\s]+\.(py|sh)", argument)):
        if not absolute(script, base).exists():
            raise JobError(f"{absolute(script, base)} does not exist; create it or correct `command`")

    def evaluate(attempt: Attempt) -> None:
        request = attempt.request
        request.artifacts.mkdir(parents=True, exist_ok=True)
        values = {"checkpoint": request.checkpoint.path, "step": "" if request.step is None else request.step}
        values |= {"run": request.run, "artifacts": request.artifacts, "seed": request.seed}
        arguments = [
            re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), text) for text in job.command
        ]
        status, output, errors = _run(arguments, {**os.environ, "PATH": search_path})
        if status:
            last_line = errors.strip().rpartition("\n")[2]
            kind = (
                JobError if last_line.startswith(("ModuleNotFoundError", "ImportError", "SyntaxError")) else CrashError
            )
            raise kind(f"the command {describe_exit(status)}: {last_line}".removesuffix(": "))
        printed = last_json_object(output)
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

    return evaluate
