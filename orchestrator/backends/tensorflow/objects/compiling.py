"""Traces a model's function once, so that the trace serves every batch of every checkpoint."""

import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.shared import onednn
from orchestrator.backends.tensorflow.graphs import protos
from orchestrator.backends.tensorflow.tensors import example_shape, first_rows, spec_like
from orchestrator.backends.tensorflow.tuning import Tuned
from orchestrator.core.errors import OrchestratorError, describe
from orchestrator.runtime.arrays import agree

# Inputs of varying length would be traced for ever, so after this many shapes one trace takes all.
_EXACT_TRACES = 3
_TOLERANCE = 1e-3
# This key among the traces marks a function that cannot be compiled, and so runs eagerly on every new shape.
_EAGER = ()
# An old Keras's Flatten fails with this message after a layer whose width it does not know.
_NEEDS_BATCH_SIZE = "Only one input size may be -1"


def _invoke(function: Callable[..., Any], arguments: tuple, options: dict[str, Any]) -> Any:
    return function(*arguments, **options)


@cache
def _converted_invoke() -> Callable[..., Any]:
    return tf.autograph.to_graph(_invoke)


def call_users_code(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls a function so that, inside a trace, AutoGraph turns its `if` and `for` into ops.

    AutoGraph is slow, so our own code is traced without it.
    """
    invoke = _invoke if tf.executing_eagerly() else _converted_invoke()
    return invoke(function, arguments, options)


def _common_shape(shapes: tuple) -> list[int | None]:
    """Returns the shape that covers all of these, with None where their sizes differ."""
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]


class Compiled:
    """Runs `function` as a trace, on a flat list of tensors that share their first dimension.

    `lock` is held whenever `function` itself runs, since layers keep each call's penalties in lists. The first `inputs`
    tensors are the model's. While `is_plain` holds, the trace runs as it was written.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        lock: Any,
        *,
        inputs: int,
        xla: bool,
        is_plain: Callable[[], bool],
        log: Callable[[str], None],
    ) -> None:
        self._is_plain = is_plain
        self._function = function
        self._inputs = inputs
        self._xla = xla
        self._log = log
        self._tuned: list[Tuned] = []
        self._traces: dict[tuple, Callable[..., Any]] = {}
        self._by_spec: dict[tuple, Callable[..., Any]] = {}
        self._lock = lock
        # This is the first trace that was made.
        self.first: Any = None
        self.ops: set[str] = set()

    @property
    def is_pure(self) -> bool:
        """Returns whether the function has been traced, and has neither state nor randomness."""
        return self.first is not None and _EAGER not in self._traces and protos.is_pure(self.ops)

    def begin(self) -> None:
        """Makes the tuned traces check themselves again. It must be called after every change of the weights."""
        for tuned in self._tuned:
            tuned.begin()

    def __call__(self, tensors: list[Any]) -> Any:
        key = tuple(map(example_shape, tensors))
        if (trace := self._traces.get(key)) is None:
            with self._lock:
                trace = self._traces.get(key) or self._traces.get(_EAGER) or self._prepare(key, tensors)
        if not self._tuned and not (self._xla and self.is_pure):
            onednn.note_batch(self.ops, tensors[0].shape[0])
        try:
            return trace(*tensors)
        except tf.errors.InvalidArgumentError as error:
            if _NEEDS_BATCH_SIZE not in str(error):
                raise
            self._traces[key] = self._eagerly
            return self._fall_back(error, *tensors)

    def _fall_back(self, error: Exception, *tensors: Any) -> Any:
        """Runs the function eagerly, for this batch and for every new shape.

        Some models need to know the batch size, or call NumPy. A real fault raises again here, more clearly.
        """
        returned = self._eagerly(*tensors)
        self._log(f"the model cannot be compiled, so it runs eagerly, which is slower: {describe(error, 200)}")
        self._traces[_EAGER] = self._eagerly
        return returned

    def _eagerly(self, *tensors: Any) -> Any:
        with self._lock:
            return self._function(*tensors)

    def _trace(self, specs: list[Any], xla: bool) -> Any:
        """Traces the function, and leaves the random generators of Python and NumPy as they were."""
        # Only a worker's first evaluation traces, and it must draw the same numbers afterwards as the later ones.
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        try:
            return tf.function(self._function, autograph=False, jit_compile=xla).get_concrete_function(*specs)
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def _prepare(self, key: tuple, tensors: list[Any]) -> Callable[..., Any]:
        """Returns the function to run for a new `key`, which holds the shape of an example in each tensor."""
        if len(self._traces) >= _EXACT_TRACES:
            seen_by_tensor = list(zip(key, *self._traces, strict=True))
            shapes = [_common_shape(seen) for seen in seen_by_tensor]
        else:
            shapes = [list(shape) for shape in key]
        specs = [spec_like(tensor, [None, *shape]) for shape, tensor in zip(shapes, tensors, strict=True)]
        if trace := self._by_spec.get(tuple(specs)):
            return self._traces.setdefault(key, trace)
        try:
            trace = self._trace(specs, False)
        except OrchestratorError:
            raise
        except Exception as error:
            return partial(self._fall_back, error)
        graph_def = trace.graph.as_graph_def()
        self.ops |= protos.reachable_ops(graph_def, list(graph_def.node))
        self.first = self.first or trace
        if self.is_pure:
            trace = self._plain_or_faster(trace, specs, tensors)
        self._traces[key] = trace
        self._by_spec[tuple(specs)] = trace
        return self._traces[key]

    def _plain_or_faster(self, trace: Any, specs: list[Any], tensors: list[Any]) -> Callable[..., Any]:
        """Returns a function that chooses, for each batch, between the trace as written and a faster form."""
        as_written = self._make_runnable(trace, specs, tensors)
        faster = self._speed_up(trace, as_written, specs, tensors)

        def run(*batch: Any) -> Any:
            is_plain = self._is_plain() and not onednn.would_be_slow(self.ops, batch[0].shape[0])
            return as_written(*batch) if is_plain else faster(*batch)

        return run

    def _speed_up(self, trace: Any, as_written: Any, specs: list[Any], tensors: list[Any]) -> Callable[..., Any]:
        """Returns the trace compiled with XLA or tuned, or `as_written` if neither is possible."""
        if self._xla and (compiled := self._with_xla(as_written, specs, tensors)):
            return compiled
        if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
            return as_written
        try:
            # Batches side by side meet the later shapes in any order, which must not decide how one is run.
            tuned = Tuned(trace, as_written, inputs=self._inputs, may_split=trace is self.first, log=self._log)
        except Exception as error:
            self._log(f"the model runs as written, which may be slower: {describe(error, 200)}")
            return as_written
        self._tuned.append(tuned)
        return tuned

    def _make_runnable(self, trace: Any, specs: list[Any], tensors: list[Any]) -> Any:
        """Returns the trace, or one compiled with XLA if the CPU has no kernels for its channels-first ops."""
        try:
            if protos.is_channels_first(trace.graph.as_graph_def()):
                trace(*(first_rows(tensor, 2) for tensor in tensors))
        except (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError) as error:
            if "NHWC" in str(error) or "NCHW" in str(error):
                return self._trace(specs, True)  # XLA has the channels-first kernels that the CPU lacks.
        return trace

    def _with_xla(self, plain: Any, specs: list[Any], tensors: list[Any]) -> Any:
        """Returns the function compiled with XLA, or logs why not and returns None if it fails or disagrees."""
        expected = plain(*tensors)
        try:
            trace = self._trace(specs, True)
            pairs = zip(tf.nest.flatten(expected), tf.nest.flatten(trace(*tensors)), strict=True)
            is_same = all(agree(np.asarray(a), np.asarray(b), _TOLERANCE) for a, b in pairs)
            problem = None if is_same else "its outputs differ"
        except Exception as error:
            problem = describe(error, 200)
        if problem:
            self._log(f"XLA is not used for this model: {problem}")
            return None
        return trace
