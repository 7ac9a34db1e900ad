"""What works on one checkpoint or one project, without a daemon."""
