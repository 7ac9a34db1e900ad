"""A `python` job that records each example: how well an embedding of digits finds others of the same kind.

`python retrieval.py DIRECTORY` trains the embedding.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import digits
import keras
import numpy as np


def build() -> keras.Model:
    layers = [keras.layers.Flatten(), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(8)]
    return keras.Sequential([keras.Input((8, 8, 1)), *layers, keras.layers.UnitNormalization()])


def factory() -> Callable[[Any], None]:
    model = build()
    queries, query_labels = digits.validation()
    gallery, gallery_labels = digits.training()

    def evaluate(ctx: Any) -> None:
        ctx.restore(model)
        similarities = np.asarray(model(queries)) @ np.asarray(model(gallery)).T
        for index, label in enumerate(query_labels):
            found = gallery_labels[np.argsort(-similarities[index])]
            rank = 1 + np.argmax(found == label)
            ctx.example(index, reciprocal_rank=1 / rank, hit=rank == 1, query=f"a {label}", nearest=f"a {found[0]}")

    return evaluate


def train(directory: str, epochs: int = 10) -> None:
    """Trains the embedding under a classifier's head, and saves it without the head."""
    keras.utils.set_random_seed(0)
    embedding = build()
    classifier = keras.Sequential([embedding, keras.layers.Dense(10, activation="softmax")])
    classifier.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    Path(directory).mkdir(parents=True, exist_ok=True)
    for epoch in range(1, epochs + 1):
        classifier.fit(*digits.training(), verbose=0)
        embedding.save_weights(f"{directory}/epoch-{epoch}.weights.h5")


if __name__ == "__main__":
    train(sys.argv[1])
