"""The daemon's one line for each event, and its warnings about evaluations."""

from collections.abc import Callable

from orchestrator.daemon.scheduling.state import Track
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import results


class Journal:
    def __init__(self, db: Database, say: Callable[[str], None]) -> None:
        self._db, self.say = db, say

    def about(self, what: str, track: Track, checkpoint: str, step: int | None, detail: str) -> None:
        at_step = "" if step is None else f"  step {step}"
        self.say(f"{what}  {track.job}  {track.run}/{checkpoint}{at_step}  {detail}")

    def warn(self, evaluation_id: int, message: str) -> None:
        results.add_log(self._db, evaluation_id, "warning", message)
        self.say(f"warning  {message}")
