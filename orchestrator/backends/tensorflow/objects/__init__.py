"""Models that are Python objects: Keras 3, Keras 2 and `tf.Module`."""
