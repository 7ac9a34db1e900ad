"""The metric classes that Keras ships."""

import inspect

import keras


def metric_classes() -> dict[str, type]:
    return {key: value for key, value in vars(keras.metrics).items() if inspect.isclass(value) and key != "Metric"}
