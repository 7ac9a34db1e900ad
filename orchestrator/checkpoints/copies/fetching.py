"""Pins a checkpoint that was not pinned on arrival, or whose pin has been released."""

from dataclasses import dataclass

from orchestrator.checkpoints import formats, sources
from orchestrator.checkpoints.copies.copying import Changed
from orchestrator.checkpoints.copies.pins import Pins
from orchestrator.checkpoints.formats.base import Incomplete, NotACheckpoint
from orchestrator.checkpoints.listing import list_candidates
from orchestrator.checkpoints.saved import SavedCheckpoint


@dataclass(frozen=True)
class Fetched:
    """The answer to a request for a pin. At most one of the three problems is set."""

    checkpoint: SavedCheckpoint
    forced: bool
    # The key of a pin that was made, and so has an arrival's hold on it. It may be of other content.
    new_pin: str | None = None
    gone: str | None = None
    damaged: str | None = None
    no_room: str | None = None


def fetch(pins: Pins, checkpoint: SavedCheckpoint, *, forced: bool) -> Fetched:
    """Pins a checkpoint from its original, unless a sound pin is there, and returns how that went.

    The original may have been touched, replaced or deleted since it was found.
    """
    candidate = checkpoint.candidate
    metadata = checkpoint.metadata
    directory = sources.locate(checkpoint.directory)
    fate = "overwritten"
    try:
        if pins.is_ready(checkpoint.key) or pins.verify_survivor(checkpoint.key):
            return Fetched(checkpoint, forced)
        if candidate.has_exact_versions and not candidate.is_unchanged(directory):
            directory.source.refresh()
        if not candidate.is_unchanged(directory):
            name = candidate.name
            listing = list_candidates(directory, lambda folder: folder == name, candidate.folder)
            candidate = listing.candidates[name]
            candidate = candidate.identified_like(checkpoint.candidate)
            formats.examine(directory, candidate, accept_foreign=metadata.is_foreign)
        pinned = pins.pin(checkpoint.run, checkpoint.directory, candidate, metadata, live=forced, forced=forced)
        gone = None if pinned.key == checkpoint.key else describe_loss(fate)
        return Fetched(checkpoint, forced, pinned.key, gone=gone)
    except Incomplete as error:
        if failure := directory.source.failure:
            return Fetched(checkpoint, forced, no_room=f"{candidate.name} to be copied ({failure})")
        if candidate == checkpoint.candidate:
            return Fetched(checkpoint, forced, damaged=str(error))
    except (KeyError, FileNotFoundError, NotADirectoryError):
        fate = "deleted"
    except (Changed, NotACheckpoint):
        fate = "overwritten or deleted"
    except Exception as error:
        return Fetched(checkpoint, forced, no_room=f"{candidate.name} to be copied ({error})")
    return Fetched(checkpoint, forced, gone=describe_loss(fate))


def describe_loss(fate: str) -> str:
    """Returns the reason of an evaluation whose checkpoint has met that fate."""
    return f"it was {fate} before its turn, and we had no copy of it (see pin_budget)"
