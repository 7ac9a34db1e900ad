"""The Keras code that is the same on every framework, and the back end for Keras on PyTorch or JAX."""
