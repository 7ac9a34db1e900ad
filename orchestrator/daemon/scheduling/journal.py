"""Prints the daemon's one line for each event, and stores its warnings about evaluations."""

from collections.abc import Callable

from orchestrator.daemon.scheduling.state import Track
from orchestrator.store.connection.writer import Database
from orchestrator.store.write import results


class Journal:
    """Writes the daemon's output. `say` prints a line as it is."""

    def __init__(self, db: Database, say: Callable[[str], None]) -> None:
        self._db = db
        self.say = say

    def say_of_checkpoint(self, what: str, track: Track, checkpoint: str, step: int | None, detail: str) -> None:
        """Prints a line that says what happened to one checkpoint of a track."""
        at_step = "" if step is None else f"  step {step}"
        self.say(f"{what}  {track.job}  {track.run}/{checkpoint}{at_step}  {detail}")

    def warn(self, evaluation_id: int, message: str) -> None:
        """Stores a warning in the evaluation's log, and prints it."""
        results.add_log(self._db, evaluation_id, "warning", message)
        self.say(f"warning  {message}")
