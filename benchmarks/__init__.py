"""Speed and endurance, measured beside peers in the same run."""
