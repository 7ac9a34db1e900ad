"""Builds the leaderboard, the error tables, comparisons, plots, graph drawings and the HTML report."""
