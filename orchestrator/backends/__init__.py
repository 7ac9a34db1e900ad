"""The back ends, which run checkpoints. Each framework has a package, which is imported only when it is needed."""
