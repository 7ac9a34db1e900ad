"""The back end for TensorFlow and Keras, which loads their checkpoints strictly.

Only workers and one-off tools import this package.
"""
