"""Opens the database for readers and for the one writer, and guards it on local and network disks."""
