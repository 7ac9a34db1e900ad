"""Expected errors. Their text is complete for a user, so they are shown without a traceback."""

import difflib
import shlex
import sys
from collections.abc import Iterable

EXCLUDE_ADVICE = "; if it is not meant for this job, name it in `exclude`"


class OrchestratorError(Exception):
    """A request could not be met."""

    exit_status = 1


class UsageError(OrchestratorError):
    """The arguments or the config are wrong."""

    exit_status = 2


class JobError(OrchestratorError):
    """The job cannot evaluate any checkpoint, so it is held until it is fixed."""


class EvaluationError(OrchestratorError):
    """This checkpoint cannot be scored, and trying again would not help."""


class CrashError(OrchestratorError):
    """This evaluation broke down, and another try may go better."""


class UnknownWatchKeyError(OrchestratorError, LookupError):
    """A dump holds nothing for that node, slot and debug op."""


def did_you_mean(word: str, known: Iterable[str], *, cutoff: float = 0.5, most: int = 1) -> str:
    """Returns a message's ending that suggests the nearest known words, or "" if none is near."""
    near = difflib.get_close_matches(word, list(known), n=most, cutoff=cutoff)
    if not near:
        return ""
    return f"; did you mean {' or '.join(map(repr, near))}?"


def short_list(items: Iterable[object], most: int = 6, separator: str = ", ") -> str:
    """Joins the first few items, and says how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + rest


def install_command(packages: str) -> str:
    """Returns the command that installs packages for our own Python, since a plain `pip` may be the trainer's."""
    return shlex.join([sys.executable, "-m", "pip", "install", *packages.split()])


def missing_extra(extra: str, package: str, purpose: str) -> str:
    """Returns the message that says which extra is needed for a purpose, and how to install it."""
    return (
        f"{purpose} needs the `{extra}` extra: run `{install_command(package)}`, or "
        f"`{install_command(f'.[{extra}]')}` in a checkout of checkpoint-orchestrator"
    )


def describe(error: BaseException, most: int = 600) -> str:
    """Describes any exception in one line. Libraries put the cause first or last, so a long text keeps both ends."""
    text = " ".join(str(error).split())
    if isinstance(error, OrchestratorError):
        return text
    if len(text) > most:
        text = f"{text[: most // 2]} … {text[-most // 2 :]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
