"""Data that a user's function returns."""
