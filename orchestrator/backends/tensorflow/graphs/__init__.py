"""Models that are stored graphs, and run in a session: Saver checkpoints and SavedModels."""
