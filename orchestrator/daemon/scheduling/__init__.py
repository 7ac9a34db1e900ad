"""Decides what is evaluated next, and when."""
