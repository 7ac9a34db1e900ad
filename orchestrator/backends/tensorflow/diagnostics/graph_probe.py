"""Looks inside TensorFlow 1 graphs: with fetches for summaries, and with TensorFlow's debugger for dumps."""

import itertools
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from orchestrator.backends.shared.differences import TRAINING_STATE
from orchestrator.backends.shared.probe import Probe, Unsupported, is_broken
from orchestrator.backends.tensorflow import internals
from orchestrator.backends.tensorflow.diagnostics.values import as_array, stand_in_loss
from orchestrator.backends.tensorflow.graphs.loop import GraphLoop
from orchestrator.backends.tensorflow.graphs.model import GraphModel
from orchestrator.backends.tensorflow.graphs.sessions import upstream
from orchestrator.backends.tensorflow.stored_variables import open_variables
from orchestrator.runtime.attempt import Attempt
from orchestrator.runtime.dumps import IDENTITY, NAN_COUNT, Recorded

v1 = tf.compat.v1
_ACTIVATIONS = (
    "Relu",
    "Relu6",
    "LeakyRelu",
    "Elu",
    "Selu",
    "Tanh",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "MaxPool",
    "AvgPool",
)
_HANDLES = (tf.resource, tf.variant)
# Gradient ops are added to a graph once, and not for every checkpoint.
_gradient_ops: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class _SessionProbe(Probe):
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._model = attempt, attempt.model
        self._graph, self._checkpoint = self._model.stored.graph, attempt.request.checkpoint
        self._path = internals.in_order_of_creation(self._model.path)

    @abstractmethod
    def _fresh(self, batch: Any, *, optimise: bool = True) -> AbstractContextManager[tuple[Any, dict[Any, Any]]]:
        """A session that is about to see the batch, and its feeds. What it changes is thrown away."""

    @property
    @abstractmethod
    def _targets(self) -> list[Any]: ...

    def _trainable(self) -> list[Any]:
        if not (found := self._graph.get_collection("trainable_variables")) or self._is_wrapped:
            raise Unsupported("the graph does not list its trainable variables")
        return [variable for variable in found if variable.dtype.base_dtype.is_floating]

    @property
    def _is_wrapped(self) -> bool:
        meta = self._model.stored.meta
        return meta is not None and meta.HasField("object_graph_def")

    def _require_inner_nodes(self) -> None:
        if self._is_wrapped:
            raise Unsupported("a SavedModel 2 hides its nodes inside functions")

    def variables(self) -> list[tuple[str, np.ndarray, bool]]:
        if self._is_wrapped:
            with open_variables(self._checkpoint) as stored:
                keys = {name: key for name, key in stored.keys_by_name().items() if stored.dtypes[key].is_floating}
                return [
                    (name, as_array(stored.read(key)), True)
                    for name, key in keys.items()
                    if not TRAINING_STATE.search(key)
                ]
        trainable = {variable.op.name: variable for variable in self._trainable()}
        used = (
            v
            for v in self._graph.get_collection("variables")
            if v.op in self._model.path and v.dtype.base_dtype.is_floating
        )
        values = self._model.session.run(trainable | {variable.op.name: variable for variable in used})
        return [(name, as_array(value), name in trainable) for name, value in values.items()]

    def _gradients_of(self, target: Any, *, weighted: bool) -> tuple[Any, dict[str, Any]]:
        if self._model not in _gradient_ops:
            variables = self._trainable()
            with self._graph.as_default():
                weighting = v1.placeholder(target.dtype, target.shape) if weighted else None
                found = tf.gradients(target, variables, grad_ys=weighting)
                dense = {
                    v.op.name: tf.convert_to_tensor(g) for v, g in zip(variables, found, strict=True) if g is not None
                }
            _gradient_ops[self._model] = weighting, dense
        if not _gradient_ops[self._model][1]:
            raise Unsupported(f"{target.name} has no gradient")
        return _gradient_ops[self._model]

    def activations(self, batch: Any) -> dict[str, np.ndarray]:
        self._require_inner_nodes()
        ops = [op for op in self._path if op.type in _ACTIVATIONS and not internals.is_in_branch_or_loop(op)]
        tensors = {op.name: op.outputs[0] for op in ops} | {t.op.name: t for t in self._outputs}
        with self._fresh(batch) as (session, feeds):
            return session.run(tensors, feeds)

    @property
    def _outputs(self) -> list[Any]:
        return []

    def record(self, batch: Any, is_wanted: Callable[[str], bool]) -> list[Recorded]:
        self._require_inner_nodes()
        with self._fresh(batch, optimise=False) as (session, feeds):
            return self._debug(session, feeds, is_wanted)

    def _debug(self, session: Any, feeds: dict[Any, Any], is_wanted: Callable[[str], bool]) -> list[Recorded]:
        # What is fed does not run, so the debugger never sees it.
        fed = [
            Recorded(t.op.name, t.value_index, as_array(value)) for t, value in feeds.items() if is_wanted(t.op.name)
        ]
        tensors = [t for op in self._path if is_wanted(op.name) for t in op.outputs if t.dtype not in _HANDLES]
        with tempfile.TemporaryDirectory() as folder:
            options = v1.RunOptions()
            for tensor in tensors:
                ops = [IDENTITY, *([NAN_COUNT] if tensor.dtype in (tf.float32, tf.float64) else [])]
                internals.debugging("debug_utils").add_debug_tensor_watch(
                    options, tensor.op.name, tensor.value_index, ops, [f"file://{folder}"], True
                )
            session.run(self._targets, feeds, options=options)
            data = (
                internals.debugging("debug_data").DebugDumpDir(folder, validate=False).dumped_tensor_data
                if tensors
                else []
            )
            values = ((datum, datum.get_tensor()) for datum in data)
            return fed + [
                Recorded(datum.node_name, datum.output_slot, as_array(value), datum.debug_op, datum.device_name)
                for datum, value in values
                if isinstance(value, np.ndarray | np.generic)
            ]

    def _culprit(self, session: Any, feeds: dict[Any, Any]) -> tuple[str, np.ndarray] | None:
        """Of the chains of broken values that reach the end, the earliest start. A masked infinity is in none."""
        runs = (
            run
            for run in self._debug(session, feeds, lambda _: True)
            if run.debug_op == IDENTITY and is_broken(run.value)
        )
        broken = {self._graph.get_operation_by_name(run.node): run.value for run in reversed(list(runs))}
        chain = self._ends(broken)
        while earlier := {tensor.op for op in chain for tensor in op.inputs if tensor.op in broken} - chain:
            chain |= earlier
        first = next(iter(internals.in_order_of_creation(chain)), None)
        return None if first is None else (f"{first.name} ({first.type})", broken[first])

    def _ends(self, broken: dict[Any, np.ndarray]) -> set[Any]:
        """What the targets return, and what they add to a streaming metric's variables."""
        sinks = [op for op in self._path if op.type.startswith("Assign")]
        ends = {getattr(target, "op", target) for target in self._targets} | {op.inputs[1].op for op in sinks}
        return ends & broken.keys()

    def graph_def(self, batch: Any) -> Any:
        return self._model.stored.graph_def


class _ModelProbe(_SessionProbe):
    @contextmanager
    def _fresh(self, batch: Any, *, optimise: bool = True) -> Iterator[tuple[Any, dict[Any, Any]]]:
        model = self._model
        staged, size = model.stage(batch.x), model.inputs[0].shape and model.inputs[0].shape[0]
        feeds = model.feeds([array[np.arange(size) % len(array)] for array in staged] if size else staged)
        with closing(model.stored.session(optimise=optimise)) as session:
            model.stored.restore(session, self._checkpoint)
            model.stored.start(session, self._checkpoint, model.endpoints.constants)
            yield session, feeds

    @property
    def _targets(self) -> list[Any]:
        return list(self._model.endpoints.outputs.values())

    @property
    def _outputs(self) -> list[Any]:
        return self._targets

    def gradients(self, batch: Any) -> dict[str, np.ndarray]:
        weighting, gradients = self._gradients_of(self._targets[0], weighted=True)
        with self._fresh(batch) as (session, feeds):
            outputs = tf.constant(session.run(self._targets[0], feeds))
            count = min(batch.size, len(outputs))
            with tf.GradientTape() as tape:
                tape.watch(outputs)
                loss = stand_in_loss(self._attempt, batch.head(count), outputs[:count])
            return session.run(gradients, feeds | {weighting: tape.gradient(loss, outputs).numpy()})

    def first_non_finite(self, batch: Any) -> tuple[str, np.ndarray] | None:
        self._require_inner_nodes()
        with self._fresh(batch, optimise=False) as (session, feeds):
            return self._culprit(session, feeds)


class _LoopProbe(_SessionProbe):
    """The fixed batch is the first that the graph's own input gives."""

    @contextmanager
    def _fresh(self, batch: Any, *, optimise: bool = True) -> Iterator[tuple[Any, dict[Any, Any]]]:
        with self._model.started(self._checkpoint, optimise=optimise) as (session, _):
            yield session, self._model.constants

    @property
    def _targets(self) -> list[Any]:
        return self._model.eval_ops or list(self._model.final_ops.values())

    def gradients(self, batch: Any) -> dict[str, np.ndarray]:
        named = [
            op.outputs[0] for op in self._graph.get_operations() if op.name in ("total_loss", "loss") and op.outputs
        ]
        if not (losses := named[:1] or self._graph.get_collection("losses")):
            raise Unsupported('the graph has neither a tensor named "loss" nor a `losses` collection')
        with self._graph.as_default():
            total = losses[0] if len(losses) == 1 or self._model in _gradient_ops else tf.add_n(losses)
        gradients = self._gradients_of(total, weighted=False)[1]
        with self._fresh(batch) as (session, feeds):
            return session.run(gradients, feeds)

    def first_non_finite(self, batch: Any) -> tuple[str, np.ndarray] | None:
        good_steps = 0
        with self._fresh(batch) as (session, feeds), suppress(tf.errors.OutOfRangeError):
            for step in itertools.islice(itertools.count(), self._model.num_evals):
                if any(is_broken(np.asarray(value)) for value in session.run(self._targets, feeds)):
                    good_steps = step
                    break
        with self._fresh(batch, optimise=False) as (session, feeds):
            for _ in range(good_steps):
                session.run(self._targets, feeds)
            return self._culprit(session, feeds)

    def add_own_summaries(self, summary: Any) -> None:
        """Those of streaming metrics at the end of the pass; those that read the input on its first batch."""
        at_end, on_input = list[Any](), list[Any]()
        for tensor in self._graph.get_collection("summaries"):
            reads = any(op.type.startswith(("QueueDequeue", "IteratorGetNext")) for op in upstream([tensor.op]))
            (on_input if reads else at_end).append(tensor)
        self._merge(summary, self._model.session, at_end)
        if on_input:
            # Only our own pipeline runs, so a summary of another would wait for ever.
            ours = [
                t
                for t in on_input
                if all(op in self._model.path for op in upstream([t.op]) if op.type.startswith("QueueDequeue"))
            ]
            with self._fresh(None) as (session, _):
                self._merge(summary, session, ours)

    def _merge(self, summary: Any, session: Any, tensors: list[Any]) -> None:
        try:
            parts = session.run(tensors, self._model.constants)
        except tf.errors.OpError as error:
            if len(tensors) == 1:
                self._attempt.log(
                    f"the summary {tensors[0].op.name} cannot be computed: {error.message.splitlines()[0]}", "warning"
                )
            for tensor in tensors if len(tensors) > 1 else ():
                self._merge(summary, session, [tensor])
            return
        for part in parts:
            summary.MergeFromString(part)
        # A tag that is also a score would be drawn twice.
        scores = (
            {metric for _, metric in self._attempt.result.scores}
            if "metrics" in self._attempt.request.job.summaries
            else ()
        )
        for value in [value for value in summary.value if value.tag in scores]:
            summary.value.remove(value)


def probe_graph(attempt: Attempt) -> Probe | None:
    if isinstance(attempt.model, GraphLoop):
        return _LoopProbe(attempt)
    return _ModelProbe(attempt) if isinstance(attempt.model, GraphModel) else None
