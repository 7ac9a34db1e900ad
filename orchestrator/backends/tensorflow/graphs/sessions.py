"""Loads TensorFlow 1 graphs from a `.meta` file, a SavedModel or a builder, and restores them strictly."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import tensorflow as tf

from orchestrator.backends.shared import formats
from orchestrator.backends.shared.differences import NO_AVERAGES, Differences
from orchestrator.backends.tensorflow import internals
from orchestrator.backends.tensorflow.graphs import protos, safety
from orchestrator.backends.tensorflow.stored_variables import StoredVariables, open_variables
from orchestrator.config.jobs import ModelJob
from orchestrator.core.errors import EvaluationError, JobError, describe, did_you_mean
from orchestrator.core.usercode import describe_with_location
from orchestrator.protocol.messages import CheckpointCopy

v1 = tf.compat.v1
VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
_NEEDED_COLLECTIONS = ("variables", "trainable_variables", "local_variables", "queue_runners")
# The lines of TensorFlow's errors that start like this do not state the cause.
_TRACE_LINES = (
    "File ",
    "Detected at node",
    "Graph execution error",
    "Node:",
    "[[",
    "Original stack",
    "2 root error",
    "<stack",
)


def upstream(ops: Iterable[Any], fed: Iterable[Any] = ()) -> set[Any]:
    """Returns these ops and all that must run before them, given that the tensors in `fed` are fed."""
    needed = set()
    waiting = list(ops)
    fed_names = {tensor.name for tensor in fed}
    while waiting:
        op = waiting.pop()
        if op not in needed:
            needed.add(op)
            waiting += [tensor.op for tensor in op.inputs if tensor.name not in fed_names]
            waiting += op.control_inputs
    return needed


def op_of(element: Any) -> Any:
    """Returns the op that makes a tensor. An op is returned as it is."""
    return element if isinstance(element, tf.Operation) else element.op


class _GuardedSession(v1.Session):  # type: ignore[name-defined]
    """A session that passes its fetches and feeds to a check before it runs them."""

    def __init__(self, check: Callable[[Any, Iterable[Any]], None], **options: Any) -> None:
        super().__init__(**options)
        self._check = check

    def run(self, fetches: Any, feed_dict: Any = None, **options: Any) -> Any:
        self._check(fetches, feed_dict or ())
        return super().run(fetches, feed_dict, **options)

    def make_callable(self, fetches: Any, feed_list: Any = None, **options: Any) -> Any:
        self._check(fetches, feed_list or ())
        return super().make_callable(fetches, feed_list, **options)


class StoredGraph:
    """A graph that checkpoints are restored into.

    `meta` is the MetaGraphDef of a graph that was read from a file. `built` is what the job's builder returned.
    """

    def __init__(self, graph: Any, job: ModelJob, meta: Any = None, built: Any = None) -> None:
        self.graph = graph
        self.meta = meta
        self.built = built
        self._job = job
        self.graph_def = meta.graph_def if meta else graph.as_graph_def()
        # The model over this graph, which lives as long as the graph is kept warm.
        self.model: Any = None
        self._channels_first = protos.is_channels_first(self.graph_def)
        self._known_harmless: set[tuple[frozenset[Any], frozenset[str]]] = set()

    @classmethod
    def read(cls, checkpoint: CheckpointCopy, job: ModelJob, seed: int) -> "StoredGraph":
        """Imports the graph that is stored with a checkpoint. Raises EvaluationError if TensorFlow cannot."""
        meta = protos.read_meta_graph(checkpoint)
        protos.make_portable(meta, seed)
        for last_try in (False, True):
            try:
                with tf.Graph().as_default() as graph:
                    v1.train.import_meta_graph(meta, clear_devices=True)
                break
            except Exception as error:
                if last_try:
                    raise EvaluationError(f"TensorFlow cannot import the stored graph: {describe(error)}") from error
                # Collections of libraries that no longer exist cannot be read back, and nothing needs them.
                for name, collection in list(meta.collection_def.items()):
                    if collection.HasField("bytes_list") and name not in _NEEDED_COLLECTIONS:
                        del meta.collection_def[name]
        return cls(graph, job, meta)

    @classmethod
    def build(cls, builder: Callable[[], Any], job: ModelJob, seed: int) -> "StoredGraph":
        """Runs the job's builder in a new graph. Raises JobError if it fails."""
        with tf.Graph().as_default() as graph:
            v1.set_random_seed(seed)
            try:
                built = builder()
            except Exception as error:
                raise JobError(f"{job.builder} failed: {describe_with_location(error)}") from error
        return cls(graph, job, built=built)

    def element(self, name: str, key: str, *, tensor: bool = True) -> Any:
        """Returns the tensor or op of this name, or raises an EvaluationError that names the job's `key`.

        With `tensor`, an op's name stands for its first output.
        """
        try:
            element = self.graph.as_graph_element(name)
        except (KeyError, ValueError):
            hint = did_you_mean(name, [op.name for op in self.graph.get_operations()], cutoff=0.6, most=3)
            raise EvaluationError(f"`{key}` names {name!r}, which is not in the graph{hint}") from None
        if tensor and isinstance(element, tf.Operation):
            if not element.outputs:
                raise EvaluationError(f"`{key}` names {name!r}, an op that has no value")
            return element.outputs[0]
        return element

    def feeds(self, aliases: dict[str, str] | None = None) -> dict[Any, Any]:
        """Returns the job's `feed` by tensor. `aliases` maps other names that the job may use to tensors' names."""
        aliases = aliases or {}
        return {self.element(aliases.get(name, name), "feed"): value for name, value in self._job.feed.items()}

    def session(self, *, optimise: bool = True) -> Any:
        """Opens a session on the CPU that refuses to run unsafe ops.

        A channels-first graph is always optimised, since the optimiser converts it to the layout that the CPU runs.
        """
        config = v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
        rewriting = config.graph_options.rewrite_options
        if self._channels_first:
            rewriting.cpu_layout_conversion = rewriting.NCHW_TO_NHWC
        elif not optimise:
            rewriting.disable_meta_optimizer = True
            config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
        return _GuardedSession(self.require_harmless, graph=self.graph, config=config)

    def require_harmless(self, fetches: Any, fed: Iterable[Any] = ()) -> None:
        """Raises EvaluationError if these fetches would run an op that needs `trust`.

        A graph that the job's own code has built is trusted like that code.
        """
        if self.meta is None or self._job.trust:
            return
        elements = [self.graph.as_graph_element(fetch) for fetch in tf.nest.flatten(fetches)]
        ops = frozenset(map(op_of, elements))
        tensors = [self.graph.as_graph_element(feed) for feed in fed]
        key = ops, frozenset(tensor.name for tensor in tensors)
        if key not in self._known_harmless:
            safety.require_harmless_nodes(self.graph_def, [op.node_def for op in upstream(ops, tensors)])
            self._known_harmless.add(key)

    def restore(self, session: Any, checkpoint: CheckpointCopy) -> None:
        """Restores a checkpoint's variables with the graph's own saver, or by name if it has none.

        Nothing is initialised first, so a variable that the checkpoint lacks can never be read.
        """
        if (
            checkpoint.format == formats.SAVED_MODEL
            and not (checkpoint.path / "variables" / "variables.index").exists()
        ):
            return
        with open_variables(checkpoint) as stored:
            if self.meta is not None and self.meta.HasField("saver_def"):
                self._run_saver(session, stored)
            else:
                restore_by_name(session, stored, ema=self._job.weights == "ema")

    @cached_property
    def _assign_ops(self) -> dict[str, Any]:
        """Returns the op with which the saver assigns each key of the checkpoint, or None for a partitioned one."""
        assign_ops: dict[str, Any] = {}
        restore_op = self.graph.get_operation_by_name(self.meta.saver_def.restore_op_name.partition(":")[0])
        for op in upstream([restore_op]):
            if op.type not in ("RestoreV2", "RestoreSlice", "Restore"):
                continue
            keys = op.inputs[1].op.get_attr("value").string_val
            for key, tensor in zip(keys, op.outputs, strict=True):
                consumer = _final_consumer(tensor)
                name = key.decode()
                is_assigned_once = consumer and consumer.type.startswith("Assign") and name not in assign_ops
                is_whole = is_assigned_once and "/part_" not in consumer.inputs[0].name
                assign_ops[name] = consumer if is_whole else None
        return assign_ops

    def _require_fit(self, stored: StoredVariables) -> None:
        """Raises DoesNotFit unless the checkpoint holds the variables that the saver restores, in their shapes."""
        differences = Differences()
        for key, op in self._assign_ops.items():
            if key not in stored.shapes:
                differences.missing.append(key)
            elif op is not None:
                shape = _variable_shape(op.inputs[0].op)
                if shape is not None:
                    differences.compare_shapes(key, stored.shapes[key], shape)
        if self._assign_ops and not stored.has_objects:
            differences.unexpected = stored.unexpected(self._assign_ops)
        differences.check()

    def _run_saver(self, session: Any, stored: StoredVariables) -> None:
        """Restores with the graph's own saver, and then assigns the moving averages if the job wants them."""
        self._require_fit(stored)
        saver = self.meta.saver_def
        try:
            session.run(saver.restore_op_name, {saver.filename_tensor_name: stored.prefix})
        except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError) as error:
            raise EvaluationError(f"the variables do not fit the stored graph: {first_cause(error)}") from error
        if self._job.weights == "ema":
            self._assign_averages(session, stored)

    def _assign_averages(self, session: Any, stored: StoredVariables) -> None:
        """Overwrites each variable with its moving average. Raises EvaluationError if none has one."""
        if None in self._assign_ops.values():
            restore_by_name(session, stored, ema=True)  # Only the variables know how they are partitioned.
            return
        averages = {}
        for name, op in self._assign_ops.items():
            if key := stored.average_of(name):
                averages[op] = key
        if not averages:
            raise EvaluationError(NO_AVERAGES)
        session.run(list(averages), {op.inputs[1]: stored.read(key) for op, key in averages.items()})

    def start_ops(self) -> list[Any]:
        """Returns the ops that a new session runs after the restore.

        They initialise the local variables, and then run a SavedModel's own start op or else initialise the tables.
        """
        if self.meta is not None and "__saved_model_init_op" in self.meta.signature_def:
            name = self.meta.signature_def["__saved_model_init_op"].outputs["__saved_model_init_op"].name
            ops = [self.element(name, "signature", tensor=False)]
        else:
            ops = self.graph.get_collection("saved_model_main_op") or self.graph.get_collection("legacy_init_op")
        main_ops = [op for op in ops if getattr(op, "type", "") != "NoOp" or op.control_inputs]
        local = (*self.graph.get_collection("local_variables"), *self.graph.get_collection("metric_variables"))
        # Read back from a file, a collection of unknown kind holds bytes or tensors.
        initialisers = {variable.name: variable.initializer for variable in local if hasattr(variable, "initializer")}
        return [*initialisers.values(), *(main_ops or self.graph.get_collection("table_initializer"))]

    def start(self, session: Any, checkpoint: CheckpointCopy, constants: dict[Any, Any]) -> None:
        """Runs `start_ops`, and feeds them the paths of the checkpoint's assets."""
        assets = list(self.meta.asset_file_def) if self.meta else []
        if self.meta and not assets and "saved_model_assets" in self.meta.collection_def:
            packed = self.meta.collection_def["saved_model_assets"].any_list.value
            assets = [internals.AssetFileDef.FromString(asset.value) for asset in packed]
        feeds = {
            asset.tensor_info.name: str(checkpoint.path / "assets" / Path(asset.filename).name) for asset in assets
        }
        session.run(self.start_ops(), {**feeds, **constants})


def _final_consumer(tensor: Any) -> Any:
    """Returns the op that takes a tensor, past those that only pass it on, or None if there is none."""
    consumer = next(iter(tensor.consumers()), None)
    while consumer is not None and consumer.type in ("Identity", "Cast", "Reshape"):
        consumer = next(iter(consumer.outputs[0].consumers()), None)
    return consumer


def _variable_shape(op: Any) -> list[int] | None:
    """Returns the shape of a variable's op, or None if it is another op or the shape is not fully known."""
    if op.type not in VARIABLE_OPS:
        return None
    shape = tf.TensorShape(op.get_attr("shape"))
    # The oldest variable op cannot tell a scalar from an unknown shape.
    is_known = shape.is_fully_defined() and (shape.rank or op.type != "Variable")
    return shape.as_list() if is_known else None


def first_cause(error: Exception) -> str:
    """Returns the line of a TensorFlow error that states its cause, without the stack traces around it."""
    lines = [line.strip() for line in getattr(error, "message", str(error)).splitlines()]
    causes = (line for line in lines if line and not line.startswith(_TRACE_LINES))
    return next(causes, describe(error))[:400]


def restore_by_name(session: Any, stored: StoredVariables, *, ema: bool) -> None:
    """Restores each variable of a session's graph from the stored one of the same name, or from its moving average.

    Raises EvaluationError, before anything is assigned, if the checkpoint does not fit.
    """
    keys = stored.keys_by_name()
    variables = session.graph.get_collection("variables")
    differences = Differences()
    used = set()
    values = {}
    has_averages = False
    for variable in variables:
        part = internals.slice_info(variable)
        name = part.full_name if part else variable.op.name
        key = keys.get(name)
        if key is None:
            if name != "global_step":
                differences.missing.append(name)
            continue
        used.add(key)
        differences.compare_shapes(name, stored.shapes[key], part.full_shape if part else variable.shape)
        if ema and (average := stored.average_of(name)):
            key = average
            has_averages = True
        if not differences:
            value = stored.read(key)
            if part:
                extents = zip(part.var_offset, part.var_shape, strict=True)
                value = value[tuple(slice(offset, offset + size) for offset, size in extents)]
            values[variable.initializer] = value
    if any(variable.op.name != "global_step" for variable in variables):
        differences.unexpected = stored.unexpected(used)
    differences.check()
    if ema and not has_averages:
        raise EvaluationError(NO_AVERAGES)
    _run_initialisers(session, values)


def _run_initialisers(session: Any, values: dict[Any, Any]) -> None:
    """Runs each variable's initialiser, with the given value fed in place of its initial one."""
    # Two variables may start from the same tensor, which can be fed only one value at a time.
    is_shared = len({op.inputs[1].name for op in values}) < len(values)
    groups = [[op] for op in values] if is_shared else [list(values)]
    for group in groups:
        session.run(group, {op.inputs[1]: values[op] for op in group})
