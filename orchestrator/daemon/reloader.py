"""Notices edits to the config and to the files that its jobs name."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.config.loading import load_config
from orchestrator.config.schema import Config
from orchestrator.config.versions import Version, Versioner, named_files, stamp
from orchestrator.errors import OrchestratorError, describe

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Reloaded:
    config: Config
    versions: dict[str, Version]
    problem: str | None = None


class Reloader:
    def __init__(self, config: Config, post: Callable[[Reloaded], None]) -> None:
        self._post = post
        self._versioner = Versioner(config.state.root / "digests.json")
        self._stop = threading.Event()
        self._loaded = self._look(config)
        self.current = Reloaded(config, self._versions(config))

    def _versions(self, config: Config) -> dict[str, Version]:
        return {name: self._versioner.version(job, config.base) for name, job in config.jobs.items()}

    @staticmethod
    def _look(config: Config) -> list[tuple]:
        files = (file for job in config.jobs.values() for file in named_files(job, config.base))
        return [(path, stamp(path)) for path in (config.path, *files)]

    def start(self) -> None:
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        previous = self._loaded
        while not self._stop.wait(_POLL_SECONDS):
            try:
                look = self._look(self.current.config)
            except OSError:
                continue
            # Twice the same, so that a file is not taken while it is being saved.
            if look == previous != self._loaded:
                self._loaded = look
                self.current = self._reload()
                self._post(self.current)
            previous = look

    def _reload(self) -> Reloaded:
        config, problem = self.current.config, None
        try:
            edited = load_config(config.path, config.state.root)
            if edited.settings.state_dir != config.settings.state_dir or edited.state != config.state:
                raise OrchestratorError("`state_dir` and `database` change only with a restart")
            config = edited
        except Exception as error:
            problem = f"the edited config is not in use, and the last good one runs on: {describe(error)}"
        return Reloaded(config, self._versions(config), problem)

    def close(self) -> None:
        self._stop.set()
