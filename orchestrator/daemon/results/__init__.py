"""Starts evaluations, stores what they give, and keeps the best checkpoints within the disk's budget."""
