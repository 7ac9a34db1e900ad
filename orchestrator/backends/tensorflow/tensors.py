"""Converts between our arrays and TensorFlow's tensors."""

from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.keras.internals import mask_of
from orchestrator.backends.model import digest_of
from orchestrator.backends.tensorflow.internals import shape_tuple
from orchestrator.runtime.arrays import Ragged, Sparse


def as_tensor(array: Any) -> Any:
    """Converts a dense, ragged or sparse array to a tensor of the same layout."""
    if isinstance(array, Ragged):
        return tf.RaggedTensor.from_row_splits(as_tensor(array.values), array.starts, validate=False)
    if isinstance(array, Sparse):
        return tf.SparseTensor(array.indices, array.values, array.shape)
    return tf.convert_to_tensor(array)


def as_float32_tensor(array: Any) -> Any:
    """Converts an array to a tensor, and narrows float64 to float32. Other types are kept."""
    return as_tensor(array.astype("float32") if array.dtype == np.float64 else array)


def spec_like(tensor: Any, shape: list[int | None]) -> Any:
    """Returns a spec with this shape, and with the tensor's layout and type."""
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, tensor.dtype, tensor.ragged_rank)
    if isinstance(tensor, tf.SparseTensor):
        return tf.SparseTensorSpec(shape, tensor.dtype)
    return tf.TensorSpec(shape, tensor.dtype)


def example_shape(tensor: Any) -> tuple:
    """Returns a tensor's shape without the batch's axis."""
    shape = shape_tuple(tensor) if isinstance(tensor, tf.Tensor) else tuple(tensor.shape)
    return shape[1:]


def first_rows(tensor: Any, count: int) -> Any:
    if isinstance(tensor, tf.SparseTensor):
        return tf.sparse.slice(tensor, [0] * len(tensor.shape), [count, *tensor.shape[1:]])
    return tensor[:count]


def dense_with_mask(tensor: Any) -> tuple[Any, Any]:
    """Returns an output as a dense tensor, and the mask of the positions that count, or None if all do.

    Converting the output to NumPy would lose the mask that Keras attaches to it.
    """
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.to_tensor(), tf.sequence_mask(tensor.row_lengths())
    mask = mask_of(tensor)
    if isinstance(tensor, tf.SparseTensor):
        tensor = tf.sparse.to_dense(tensor)
    return tensor, mask


def digest_of_weights(model: Any) -> str | None:
    """Returns a digest of the weights of a Keras model or a `tf.Module`, or None if they cannot be read.

    The weights are taken in the model's own order, which is the same whatever format it was saved in.
    """
    try:
        weights = model.weights if hasattr(model, "layers") else model.variables
        return digest_of(weight.numpy() for weight in weights)
    except (AttributeError, TypeError, ValueError, NotImplementedError):
        return None
