"""A sequence-to-sequence model that learns to reverse number words. `words.txt` is its vocabulary."""

import sys

import keras
import numpy as np

END, WORDS, LENGTH = 0, 11, 7


def _sentences(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    sources, targets = np.full((2, count, LENGTH), END)
    for source, target in zip(sources, targets, strict=True):
        words = random.integers(1, WORDS, random.integers(4, LENGTH))
        source[-len(words) :], target[: len(words)] = words, words[::-1]
    return sources, targets


def validation() -> tuple[np.ndarray, np.ndarray]:
    return _sentences(200, seed=1)


def train(directory: str, epochs: int = 6) -> None:
    keras.utils.set_random_seed(0)
    encoder = [keras.Input((LENGTH,), dtype="int32"), keras.layers.Embedding(WORDS, 16), keras.layers.GRU(96)]
    decoder = [
        keras.layers.RepeatVector(LENGTH),
        keras.layers.GRU(96, return_sequences=True),
        keras.layers.Dense(WORDS),
    ]
    model = keras.Sequential(encoder + decoder)
    model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    saving = keras.callbacks.ModelCheckpoint(f"{directory}/epoch-{{epoch:02d}}.keras")
    model.fit(*_sentences(3000, seed=0), batch_size=64, epochs=epochs, callbacks=[saving], verbose=2)


if __name__ == "__main__":
    train(sys.argv[1])
