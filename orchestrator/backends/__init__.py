"""What runs a checkpoint: one package for each framework, imported only when a checkpoint needs it."""
