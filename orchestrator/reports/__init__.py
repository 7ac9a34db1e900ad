"""Comparisons, plots and the HTML report, all from the database."""
