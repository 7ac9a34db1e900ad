"""A TensorFlow 1 model whose evaluation reads from a queue and ends with streaming metrics."""

import sys
from pathlib import Path

import digits
import tensorflow as tf

v1 = tf.compat.v1


def _logits(images: tf.Tensor) -> tf.Tensor:
    weights = v1.get_variable("weights", (64, 10), initializer=v1.zeros_initializer())
    return tf.matmul(tf.reshape(images, (-1, 64)), weights, name="logits")


def build() -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
    """Called inside a new graph. Each metric is a value and the op that updates it."""
    example = v1.train.slice_input_producer(list(digits.validation()), num_epochs=1, shuffle=False)
    images, labels = v1.train.batch(example, 64, allow_smaller_final_batch=True)
    logits = _logits(images)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    metrics = {"accuracy": v1.metrics.accuracy(labels, tf.argmax(logits, 1)), "loss": v1.metrics.mean(losses)}
    v1.summary.histogram("logits", logits)
    return metrics


def train(directory: str, steps: int = 120) -> None:
    Path(directory).mkdir(parents=True, exist_ok=True)
    with tf.Graph().as_default(), v1.Session() as session:
        images, labels = digits.training()
        loss = v1.losses.sparse_softmax_cross_entropy(labels, _logits(tf.constant(images)))
        step = v1.train.get_or_create_global_step()
        learn, saver = v1.train.GradientDescentOptimizer(0.5).minimize(loss, step), v1.train.Saver()
        session.run(v1.global_variables_initializer())
        for done in range(1, steps + 1):
            session.run(learn)
            if done % 40 == 0:
                print(saver.save(session, f"{directory}/model.ckpt", step))


if __name__ == "__main__":
    train(sys.argv[1])
