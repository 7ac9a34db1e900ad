"""The terminal board. It sees only the database and the lock file, so any terminal can attach."""
