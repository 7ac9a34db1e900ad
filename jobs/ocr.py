"""Reads strips of up to four handwritten digits, trained with CTC. The blank is the last class."""

import sys

import digits
import keras
import numpy as np
import tensorflow as tf

LONGEST, BLANK, PADDING = 4, 10, -1


def _strips(examples: digits.Examples, count: int) -> digits.Examples:
    random = np.random.default_rng(0)
    images, labels = np.zeros((count, 8 * LONGEST, 8), "float32"), np.full((count, LONGEST), PADDING)
    for image, label in zip(images, labels, strict=True):
        chosen = random.integers(len(examples[1]), size=random.integers(2, LONGEST + 1))
        image[: 8 * len(chosen)] = np.hstack(list(examples[0][chosen, ..., 0])).T
        label[: len(chosen)] = examples[1][chosen]
    return images, labels


def validation() -> digits.Examples:
    return _strips(digits.validation(), 200)


def build() -> keras.Model:
    columns = keras.layers.Conv1D(64, 8, strides=4, padding="same", activation="relu")
    context = keras.layers.Conv1D(64, 3, padding="same", activation="relu")
    return keras.Sequential([keras.Input((8 * LONGEST, 8)), columns, context, keras.layers.Dense(BLANK + 1)])


def _ctc(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    labels = tf.cast(labels, tf.int32)
    sparse = tf.RaggedTensor.from_tensor(labels, padding=PADDING).to_sparse()
    frames = tf.fill(tf.shape(logits)[:1], logits.shape[1])
    return tf.nn.ctc_loss(sparse, logits, None, frames, logits_time_major=False, blank_index=BLANK)


def train(directory: str, epochs: int = 5) -> None:
    keras.utils.set_random_seed(0)
    model = build()
    model.compile(keras.optimizers.Adam(1e-2), _ctc)
    saving = keras.callbacks.ModelCheckpoint(f"{directory}/epoch-{{epoch:02d}}.weights.h5", save_weights_only=True)
    model.fit(*_strips(digits.training(), 2000), epochs=epochs, callbacks=[saving], verbose=2)


if __name__ == "__main__":
    train(sys.argv[1])
