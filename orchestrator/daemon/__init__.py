"""The daemon. One thread owns its state and reads an inbox; every other thread only posts to it."""
