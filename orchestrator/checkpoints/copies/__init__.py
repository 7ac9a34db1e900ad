"""Copies checkpoints, within the room that the disk can spare."""
