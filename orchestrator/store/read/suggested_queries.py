"""Queries on the public views that commands suggest."""

DEMO_QUERY = "SELECT job, rank, run, step, value, low, high, tied FROM leaderboard"
