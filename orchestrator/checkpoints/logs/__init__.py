"""Finds and reads the logs that a trainer writes of its own loss and scores. It needs no framework."""
