"""Notices edits to the config and to the files that its jobs name."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from orchestrator.checkpoints.bucket_data import DataListings, urls_of
from orchestrator.config.loading import load_config
from orchestrator.config.schema import Config
from orchestrator.config.versions import Version, Versioner, stamp, stamps_of
from orchestrator.core.errors import OrchestratorError, describe

_POLL_SECONDS = 0.5
# A folder of images has too many files to look at twice a second.
_SECONDS_PER_FILE = 0.0005


@dataclass(frozen=True)
class Reloaded:
    """The config and its jobs' versions, and why the latest edit is not in use, if it is not."""

    config: Config
    versions: dict[str, Version]
    problem: str | None = None


class Reloader:
    """Polls the config and its jobs' files on a thread of its own, and posts each change.

    A file is read once it has looked the same at two polls, so never while it is being saved.
    """

    def __init__(self, config: Config, post: Callable[[Reloaded], None]) -> None:
        self._post = post
        self._listings = DataListings(config.state)
        self.versioner = Versioner(config.state.digests, self._listings.of)
        self._stop = threading.Event()
        # By job, and under None for the config itself: how its files looked at the last poll, and when last read.
        self._polled: dict[str | None, object] = {}
        self._taken = self._read_stamps(config)
        self.current = Reloaded(config, self._versions(config))

    def _versions(self, config: Config) -> dict[str, Version]:
        return {name: self.versioner.version(job, config) for name, job in config.jobs.items()}

    def _read_stamps(self, config: Config) -> dict[str | None, object]:
        """Returns stamps that change with each job's files, and under None with the config itself."""
        looks: dict[str | None, object] = {
            name: (stamps_of(job, config), list(map(self._listings.of, urls_of(job))))
            for name, job in config.jobs.items()
        }
        return looks | {None: stamp(config.path)}

    def suspect_data(self) -> None:
        """Has the data in buckets listed again, since a worker has met other data than its job's version has."""
        self._listings.look_again()

    def start(self) -> None:
        threading.Thread(target=self._poll_until_closed, daemon=True).start()

    def _poll_until_closed(self) -> None:
        pause = _POLL_SECONDS
        while not self._stop.wait(pause):
            try:
                updated = self._poll()
            except Exception as error:
                problem = f"the edited config is not in use, and the last good one runs on: {describe(error)}"
                updated = replace(self.current, problem=problem)
            file_count = sum(len(version.stamps) for version in updated.versions.values())
            pause = max(_POLL_SECONDS, _SECONDS_PER_FILE * file_count)
            if updated != self.current:
                self.current = updated
                self._post(updated)

    def _poll(self) -> Reloaded:
        """Returns the config and the versions with every edit that has come to rest. Raises if an edit is unusable."""
        config = self.current.config
        earlier = self._polled
        self._polled = self._read_stamps(config)
        # Each job is judged by itself, so that one whose file never stands still holds up no other.
        at_rest = {name: look for name, look in self._polled.items() if earlier.get(name) == look}
        changed = {name: look for name, look in at_rest.items() if look != self._taken.get(name)}
        if None in changed:
            self._taken[None] = changed[None]
            edited = load_config(config.path, config.state.root)
            if edited.settings.state_dir != config.settings.state_dir or edited.state != config.state:
                raise OrchestratorError("`state_dir` and `database` change only with a restart")
            self._taken = self._read_stamps(edited) | {None: changed[None]}
            return Reloaded(edited, self._versions(edited))
        self._taken |= changed
        versions = {name: self.versioner.version(job, config) for name, job in config.jobs.items() if name in changed}
        return replace(self.current, versions=self.current.versions | versions)

    def close(self) -> None:
        self._stop.set()
