"""Takes in new checkpoints from the scans, and edits of the config."""
