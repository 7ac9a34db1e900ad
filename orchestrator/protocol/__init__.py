"""What the daemon and its workers exchange."""
