"""Writes, replaces and deletes files without harming any that are not ours."""
