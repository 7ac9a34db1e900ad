"""Keeps the database's rows and the state directory's files true to each other, with or without a daemon."""
