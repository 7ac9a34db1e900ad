"""Between our arrays and TensorFlow's tensors."""

from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.keras import internals
from orchestrator.backends.model import digest_of
from orchestrator.backends.tensorflow import internals as tensorflow_internals
from orchestrator.runtime.arrays import Ragged, Sparse


def as_tensor(array: Any) -> Any:
    if isinstance(array, Ragged):
        return tf.RaggedTensor.from_row_splits(as_tensor(array.values), array.starts, validate=False)
    if isinstance(array, Sparse):
        return tf.SparseTensor(array.indices, array.values, array.shape)
    return tf.convert_to_tensor(array)


def as_float32_tensor(array: Any) -> Any:
    return as_tensor(array.astype("float32") if array.dtype == np.float64 else array)


def spec_like(tensor: Any, shape: list[int | None]) -> Any:
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, tensor.dtype, tensor.ragged_rank)
    return (tf.SparseTensorSpec if isinstance(tensor, tf.SparseTensor) else tf.TensorSpec)(shape, tensor.dtype)


def example_shape(tensor: Any) -> tuple:
    return (tensorflow_internals.shape_tuple(tensor) if isinstance(tensor, tf.Tensor) else tuple(tensor.shape))[1:]


def first_rows(tensor: Any, count: int) -> Any:
    if isinstance(tensor, tf.SparseTensor):
        return tf.sparse.slice(tensor, [0] * len(tensor.shape), [count, *tensor.shape[1:]])
    return tensor[:count]


def dense_with_mask(tensor: Any) -> tuple[Any, Any]:
    """An output, and which of its positions count, if not all do. NumPy would lose the mask that rides on it."""
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.to_tensor(), tf.sequence_mask(tensor.row_lengths())
    mask = internals.mask_of(tensor)
    return tf.sparse.to_dense(tensor) if isinstance(tensor, tf.SparseTensor) else tensor, mask


def digest_of_weights(model: Any) -> str | None:
    """Of a Keras model or a `tf.Module`. It has the same order in every format that the model can be saved in."""
    try:
        return digest_of(weight.numpy() for weight in (model.weights if hasattr(model, "layers") else model.variables))
    except (AttributeError, TypeError, ValueError, NotImplementedError):
        return None
