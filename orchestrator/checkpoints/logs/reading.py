"""Reads what is new in a run's logs, a piece at a time."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from posixpath import dirname

from orchestrator.checkpoints.logs.base import Bookmark, LoggedValue, NotALog
from orchestrator.checkpoints.logs.finding import LogFile, LogPlaces, find_logs
from orchestrator.checkpoints.sources.base import FileState
from orchestrator.core import limits
from orchestrator.core.errors import describe
from orchestrator.core.formatting import storable
from orchestrator.core.secrets import hide_in_text

_VALUES_AT_ONCE = 20_000


@dataclass(frozen=True)
class LogNews:
    """What is new in one log."""

    key: str
    source: str
    # The bookmark from which it was read, and the one to go on from.
    earlier: Bookmark
    bookmark: Bookmark
    # When it was last written, in seconds since the epoch.
    modified: float
    values: list[LoggedValue] = field(default_factory=list)
    # The file has been written anew, so the values that were read before are dropped.
    starts_over: bool = False
    planned_step: int | None = None


@dataclass
class RunNews:
    """What is new in all of a run's logs."""

    logs: list[LogNews] = field(default_factory=list)
    has_more: bool = False
    # What is wrong with each log, by its source.
    problems: dict[str, str] = field(default_factory=dict)
    # The keys of the logs that are gone, and in whose folder a new one has appeared.
    replaced: list[str] = field(default_factory=list)
    # The versions of the files that are no logs, which need not be opened again.
    rejected: set[str] = field(default_factory=set)


def _read_log(log: LogFile, earlier: Bookmark, state: FileState, version: str) -> LogNews:
    """Returns the next piece of a log. Raises OSError and NotALog."""
    modified = state.mtime_ns / 1e9
    with log.path.open() as file:
        try:
            piece = log.read(file, log.source, state.size, earlier)
        except (OSError, NotALog):
            raise
        except Exception as error:  # Each parser has errors of its own.
            problem = hide_in_text(storable(describe(error, 120)))
            return LogNews(log.key, log.source, earlier, replace(earlier, version=version, problem=problem), modified)
    bookmark = Bookmark(piece.end, piece.fingerprint, "" if piece.has_more else version, piece.problem)
    return LogNews(log.key, log.source, earlier, bookmark, modified, piece.values, piece.start == 0, piece.planned_step)


def _replaced(bookmarks: Mapping[str, Bookmark], logs: list[LogFile], news: RunNews) -> list[str]:
    new_folders = {dirname(log.key) for log in news.logs if log.key not in bookmarks}
    gone = bookmarks.keys() - {log.key for log in logs}
    return sorted(key for key in gone if dirname(key) in new_folders)


def read_news(places: LogPlaces, bookmarks: Mapping[str, Bookmark], rejected: Container[str] = ()) -> RunNews:
    """Reads on from the bookmarks, which are by key. A problem with one log is reported, and the others are read."""
    news = RunNews()
    known = set(bookmarks)
    logs = find_logs(places)
    for log in logs:
        if sum(len(each.values) for each in news.logs) >= _VALUES_AT_ONCE:
            news.has_more = True
            break
        if log.key not in known and len(known) >= limits.LOGS_PER_RUN:
            news.problems[log.source] = f"only {limits.LOGS_PER_RUN} logs of a run are read"
            continue
        bookmark = bookmarks.get(log.key, Bookmark())
        try:
            state = log.path.state()
            version = f"{log.source}:{state.size}:{state.mtime_ns}"
            if version in rejected:
                raise NotALog
            if version != bookmark.version:
                news.logs.append(_read_log(log, bookmark, state, version))
                known.add(log.key)
                bookmark = news.logs[-1].bookmark
                news.has_more |= not bookmark.version
        except NotALog:
            news.rejected.add(version)
        except FileNotFoundError:
            continue
        except OSError as error:
            news.problems[log.source] = str(error.strerror)
        if bookmark.problem:
            news.problems[log.source] = bookmark.problem
    news.replaced = _replaced(bookmarks, logs, news)
    return news
