"""What every part shares: errors, limits, paths, secrets, the handling of files, and small helpers."""
