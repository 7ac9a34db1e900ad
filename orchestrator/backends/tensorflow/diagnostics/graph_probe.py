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


def _watch_options(tensors: list[Any], folder: str) -> Any:
    """Returns run options that make the debugger write these tensors, and their counts of NaN, into a folder."""
    options = v1.RunOptions()
    for tensor in tensors:
        debug_ops = [IDENTITY, NAN_COUNT] if tensor.dtype in (tf.float32, tf.float64) else [IDENTITY]
        internals.debugging("debug_utils").add_debug_tensor_watch(
            options, tensor.op.name, tensor.value_index, debug_ops, [f"file://{folder}"], True
        )
    return options


def _read_debug_dump(folder: str) -> list[Recorded]:
    """Returns the arrays that the debugger wrote into a folder."""
    recorded = []
    for datum in internals.debugging("debug_data").DebugDumpDir(folder, validate=False).dumped_tensor_data:
        value = datum.get_tensor()
        if isinstance(value, np.ndarray | np.generic):
            recorded.append(
                Recorded(datum.node_name, datum.output_slot, as_array(value), datum.debug_op, datum.device_name)
            )
    return recorded


class _SessionProbe(Probe):
    """Looks inside a model that runs in a session."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._model = attempt.model
        self._graph = self._model.stored.graph
        self._checkpoint = attempt.request.checkpoint
        self._path = internals.in_order_of_creation(self._model.path)

    @abstractmethod
    def _fresh_session(
        self, batch: Any, *, optimise: bool = True
    ) -> AbstractContextManager[tuple[Any, dict[Any, Any]]]:
        """Yields a new session that is about to see the batch, and its feeds. What it changes is thrown away."""

    @property
    @abstractmethod
    def _targets(self) -> list[Any]:
        """Returns what an evaluation fetches for each batch."""

    def _trainable_variables(self) -> list[Any]:
        """Returns the trainable floating-point variables. Raises Unsupported if the graph does not list them."""
        variables = self._graph.get_collection("trainable_variables")
        if not variables or self._is_saved_model_2:
            raise Unsupported("the graph does not list its trainable variables")
        return [variable for variable in variables if variable.dtype.base_dtype.is_floating]

    @property
    def _is_saved_model_2(self) -> bool:
        meta = self._model.stored.meta
        return meta is not None and meta.HasField("object_graph_def")

    def _require_inner_nodes(self) -> None:
        if self._is_saved_model_2:
            raise Unsupported("a SavedModel 2 hides its nodes inside functions")

    def variables(self) -> list[tuple[str, np.ndarray, bool]]:
        if self._is_saved_model_2:
            with open_variables(self._checkpoint) as stored:
                keys = {name: key for name, key in stored.keys_by_name().items() if stored.dtypes[key].is_floating}
                return [
                    (name, as_array(stored.read(key)), True)
                    for name, key in keys.items()
                    if not TRAINING_STATE.search(key)
                ]
        trainable = {variable.op.name: variable for variable in self._trainable_variables()}
        used = (
            variable
            for variable in self._graph.get_collection("variables")
            if variable.op in self._model.path and variable.dtype.base_dtype.is_floating
        )
        values = self._model.session.run(trainable | {variable.op.name: variable for variable in used})
        return [(name, as_array(value), name in trainable) for name, value in values.items()]

    def _gradients_of(self, target: Any, *, weighted: bool) -> tuple[Any, dict[str, Any]]:
        """Returns a placeholder for the gradient at `target`, and the gradient tensors by the variables' names.

        The placeholder is None unless `weighted` is set.
        """
        if self._model not in _gradient_ops:
            variables = self._trainable_variables()
            with self._graph.as_default():
                weighting = v1.placeholder(target.dtype, target.shape) if weighted else None
                gradients = tf.gradients(target, variables, grad_ys=weighting)
                dense = {
                    variable.op.name: tf.convert_to_tensor(gradient)
                    for variable, gradient in zip(variables, gradients, strict=True)
                    if gradient is not None
                }
            _gradient_ops[self._model] = weighting, dense
        weighting, dense = _gradient_ops[self._model]
        if not dense:
            raise Unsupported(f"{target.name} has no gradient")
        return weighting, dense

    def activations(self, batch: Any) -> dict[str, np.ndarray]:
        self._require_inner_nodes()
        ops = [op for op in self._path if op.type in _ACTIVATIONS and not internals.is_in_branch_or_loop(op)]
        tensors = {op.name: op.outputs[0] for op in ops} | {tensor.op.name: tensor for tensor in self._outputs}
        with self._fresh_session(batch) as (session, feeds):
            return session.run(tensors, feeds)

    @property
    def _outputs(self) -> list[Any]:
        """Returns the tensors that are summarised with the activations, whatever their ops."""
        return []

    def record(self, batch: Any, is_wanted: Callable[[str], bool]) -> list[Recorded]:
        self._require_inner_nodes()
        with self._fresh_session(batch, optimise=False) as (session, feeds):
            return self._run_in_debugger(session, feeds, is_wanted)

    def _run_in_debugger(self, session: Any, feeds: dict[Any, Any], is_wanted: Callable[[str], bool]) -> list[Recorded]:
        """Runs the targets once under TensorFlow's debugger, and returns the values of the wanted nodes."""
        # What is fed does not run, so the debugger never sees it.
        recorded = [
            Recorded(tensor.op.name, tensor.value_index, as_array(value))
            for tensor, value in feeds.items()
            if is_wanted(tensor.op.name)
        ]
        wanted_ops = [op for op in self._path if is_wanted(op.name)]
        tensors = [tensor for op in wanted_ops for tensor in op.outputs if tensor.dtype not in _HANDLES]
        with tempfile.TemporaryDirectory() as folder:
            session.run(self._targets, feeds, options=_watch_options(tensors, folder))
            if tensors:
                recorded += _read_debug_dump(folder)
        return recorded

    def _find_culprit(self, session: Any, feeds: dict[Any, Any]) -> tuple[str, np.ndarray] | None:
        """Returns the name and the value of the earliest op from which values that are not finite reach the end.

        An infinity that is masked on the way does not count.
        """
        runs = self._run_in_debugger(session, feeds, lambda _: True)
        broken_runs = [run for run in runs if run.debug_op == IDENTITY and is_broken(run.value)]
        # In reverse, so that an op that ran several times keeps its first broken value.
        broken = {self._graph.get_operation_by_name(run.node): run.value for run in reversed(broken_runs)}
        chain = self._broken_ends(broken)
        while earlier := {tensor.op for op in chain for tensor in op.inputs if tensor.op in broken} - chain:
            chain |= earlier
        if not chain:
            return None
        first = internals.in_order_of_creation(chain)[0]
        return f"{first.name} ({first.type})", broken[first]

    def _broken_ends(self, broken: dict[Any, np.ndarray]) -> set[Any]:
        """Returns the broken ops whose values the targets return, or add to a streaming metric's variables."""
        sinks = [op for op in self._path if op.type.startswith("Assign")]
        ends = {getattr(target, "op", target) for target in self._targets} | {op.inputs[1].op for op in sinks}
        return ends & broken.keys()

    def graph_def(self, batch: Any) -> Any:
        return self._model.stored.graph_def


class _ModelProbe(_SessionProbe):
    """Looks inside a graph that is fed with the job's data."""

    @contextmanager
    def _fresh_session(self, batch: Any, *, optimise: bool = True) -> Iterator[tuple[Any, dict[Any, Any]]]:
        model = self._model
        staged = model.stage(batch.x)
        fixed_batch = model.inputs[0].shape[0] if model.inputs[0].shape else None
        if fixed_batch:
            staged = [array[np.arange(fixed_batch) % len(array)] for array in staged]
        feeds = model.feeds(staged)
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
        with self._fresh_session(batch) as (session, feeds):
            outputs = tf.constant(session.run(self._targets[0], feeds))
            count = min(batch.size, len(outputs))
            with tf.GradientTape() as tape:
                tape.watch(outputs)
                loss = stand_in_loss(self._attempt, batch.head(count), outputs[:count])
            return session.run(gradients, feeds | {weighting: tape.gradient(loss, outputs).numpy()})

    def first_non_finite(self, batch: Any) -> tuple[str, np.ndarray] | None:
        self._require_inner_nodes()
        with self._fresh_session(batch, optimise=False) as (session, feeds):
            return self._find_culprit(session, feeds)


class _LoopProbe(_SessionProbe):
    """Looks inside the graph of a `graph` job. The fixed batch is the first that the graph's own input gives."""

    @contextmanager
    def _fresh_session(self, batch: Any, *, optimise: bool = True) -> Iterator[tuple[Any, dict[Any, Any]]]:
        with self._model.started(self._checkpoint, optimise=optimise) as (session, _):
            yield session, self._model.constants

    @property
    def _targets(self) -> list[Any]:
        return self._model.eval_ops or list(self._model.final_ops.values())

    def gradients(self, batch: Any) -> dict[str, np.ndarray]:
        named = [
            op.outputs[0] for op in self._graph.get_operations() if op.name in ("total_loss", "loss") and op.outputs
        ]
        losses = named[:1] or self._graph.get_collection("losses")
        if not losses:
            raise Unsupported('the graph has neither a tensor named "loss" nor a `losses` collection')
        with self._graph.as_default():
            # Once the gradient ops exist they are reused, so no other sum is added to the graph.
            total = losses[0] if len(losses) == 1 or self._model in _gradient_ops else tf.add_n(losses)
        gradients = self._gradients_of(total, weighted=False)[1]
        with self._fresh_session(batch) as (session, feeds):
            return session.run(gradients, feeds)

    def first_non_finite(self, batch: Any) -> tuple[str, np.ndarray] | None:
        good_steps = 0
        with self._fresh_session(batch) as (session, feeds), suppress(tf.errors.OutOfRangeError):
            for step in itertools.islice(itertools.count(), self._model.num_evals):
                if any(is_broken(np.asarray(value)) for value in session.run(self._targets, feeds)):
                    good_steps = step
                    break
        with self._fresh_session(batch, optimise=False) as (session, feeds):
            for _ in range(good_steps):
                session.run(self._targets, feeds)
            return self._find_culprit(session, feeds)

    def add_own_summaries(self, summary: Any) -> None:
        """Adds the summaries that the graph itself defines.

        Those that read the input are computed on its first batch, and the others at the end of the pass.
        """
        at_end = []
        on_input = []
        for tensor in self._graph.get_collection("summaries"):
            if any(op.type.startswith(("QueueDequeue", "IteratorGetNext")) for op in upstream([tensor.op])):
                on_input.append(tensor)
            else:
                at_end.append(tensor)
        self._merge_summaries(summary, self._model.session, at_end)
        if on_input:
            # Only the job's own pipeline runs, so a summary of another would wait for ever.
            computable = [tensor for tensor in on_input if self._reads_only_started_queues(tensor)]
            with self._fresh_session(None) as (session, _):
                self._merge_summaries(summary, session, computable)

    def _reads_only_started_queues(self, tensor: Any) -> bool:
        return all(op in self._model.path for op in upstream([tensor.op]) if op.type.startswith("QueueDequeue"))

    def _merge_summaries(self, summary: Any, session: Any, tensors: list[Any]) -> None:
        """Computes these summaries and merges them into `summary`. If that fails, each is tried alone."""
        try:
            parts = session.run(tensors, self._model.constants)
        except tf.errors.OpError as error:
            if len(tensors) == 1:
                self._attempt.log(
                    f"the summary {tensors[0].op.name} cannot be computed: {error.message.splitlines()[0]}", "warning"
                )
            else:
                for tensor in tensors:
                    self._merge_summaries(summary, session, [tensor])
            return
        for part in parts:
            summary.MergeFromString(part)
        # A tag that is also a score would be drawn twice.
        if "metrics" in self._attempt.request.job.summaries:
            metrics = {metric for _, metric in self._attempt.result.scores}
            doubled = [value for value in summary.value if value.tag in metrics]
            for value in doubled:
                summary.value.remove(value)


def probe_graph(attempt: Attempt) -> Probe | None:
    """Returns a probe for the attempt's model, or None if that does not run in a session."""
    if isinstance(attempt.model, GraphLoop):
        return _LoopProbe(attempt)
    return _ModelProbe(attempt) if isinstance(attempt.model, GraphModel) else None
