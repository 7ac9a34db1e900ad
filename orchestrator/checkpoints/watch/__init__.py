"""Finds the checkpoints in a run, and decides when each is complete."""
