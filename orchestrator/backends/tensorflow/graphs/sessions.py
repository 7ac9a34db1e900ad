"""TensorFlow 1 graphs, from a `.meta` file, a SavedModel or a builder, and their strict restore."""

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
from orchestrator.core.usercode import located
from orchestrator.protocol.messages import CheckpointCopy

v1 = tf.compat.v1
VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
_NEEDED_COLLECTIONS = ("variables", "trainable_variables", "local_variables", "queue_runners")


def upstream(ops: Iterable[Any], fed: Iterable[Any] = ()) -> set[Any]:
    """All that running these ops runs, when some tensors are fed."""
    found, waiting, cut = set(), list(ops), {tensor.name for tensor in fed}
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [*(tensor.op for tensor in op.inputs if tensor.name not in cut), *op.control_inputs]
    return found


class _GuardedSession(v1.Session):  # type: ignore[name-defined]
    """Shows whatever it is about to run to a check."""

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
    def __init__(self, graph: Any, job: ModelJob, meta: Any = None, built: Any = None) -> None:
        self.graph, self.meta, self.built, self._job = graph, meta, built, job
        self.graph_def = meta.graph_def if meta else graph.as_graph_def()
        # The model over this graph, which lives as long as the graph is kept warm.
        self.model: Any = None
        self._channels_first = protos.is_channels_first(self.graph_def)
        self._known_harmless: set[tuple[frozenset[Any], frozenset[str]]] = set()

    @classmethod
    def read(cls, checkpoint: CheckpointCopy, job: ModelJob, seed: int) -> "StoredGraph":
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
        with tf.Graph().as_default() as graph:
            v1.set_random_seed(seed)
            try:
                built = builder()
            except Exception as error:
                raise JobError(f"{job.builder} failed: {located(error)}") from error
        return cls(graph, job, built=built)

    def element(self, name: str, key: str, *, tensor: bool = True) -> Any:
        try:
            found = self.graph.as_graph_element(name)
        except (KeyError, ValueError):
            hint = did_you_mean(name, [op.name for op in self.graph.get_operations()], cutoff=0.6, most=3)
            raise EvaluationError(f"`{key}` names {name!r}, which is not in the graph{hint}") from None
        if tensor and isinstance(found, tf.Operation):
            if not found.outputs:
                raise EvaluationError(f"`{key}` names {name!r}, an op that has no value")
            return found.outputs[0]
        return found

    def feeds(self, aliases: dict[str, str] | None = None) -> dict[Any, Any]:
        return {self.element((aliases or {}).get(name, name), "feed"): value for name, value in self._job.feed.items()}

    def session(self, *, optimise: bool = True) -> Any:
        config = v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
        rewriting = config.graph_options.rewrite_options
        if self._channels_first:
            rewriting.cpu_layout_conversion = rewriting.NCHW_TO_NHWC
        elif not optimise:
            rewriting.disable_meta_optimizer = True
            config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
        return _GuardedSession(self.require_harmless, graph=self.graph, config=config)

    def require_harmless(self, fetches: Any, fed: Iterable[Any] = ()) -> None:
        """A graph that the job's own code has built is trusted like that code."""
        if self.meta is None or self._job.trust:
            return
        elements = [self.graph.as_graph_element(each) for each in tf.nest.flatten(fetches)]
        ops = frozenset(each if isinstance(each, tf.Operation) else each.op for each in elements)
        tensors = [self.graph.as_graph_element(each) for each in fed]
        key = ops, frozenset(tensor.name for tensor in tensors)
        if key not in self._known_harmless:
            safety.require_harmless_nodes(self.graph_def, [op.node_def for op in upstream(ops, tensors)])
            self._known_harmless.add(key)

    def restore(self, session: Any, checkpoint: CheckpointCopy) -> None:
        """Nothing is initialised first, so a variable that the checkpoint lacks can never be read."""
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
    def _saved(self) -> dict[str, Any]:
        """By key in the checkpoint, the op with which the saver assigns it; None inside partitions."""
        found: dict[str, Any] = {}
        for op in upstream([self.graph.get_operation_by_name(self.meta.saver_def.restore_op_name.partition(":")[0])]):
            if op.type in ("RestoreV2", "RestoreSlice", "Restore"):
                keys = op.inputs[1].op.get_attr("value").string_val
                for key, tensor in zip(keys, op.outputs, strict=True):
                    user = next(iter(tensor.consumers()), None)
                    while user is not None and user.type in ("Identity", "Cast", "Reshape"):
                        user = next(iter(user.outputs[0].consumers()), None)
                    name = key.decode()
                    is_whole = user and user.type.startswith("Assign") and name not in found
                    found[name] = user if user and is_whole and "/part_" not in user.inputs[0].name else None
        return found

    def _run_saver(self, session: Any, stored: StoredVariables) -> None:
        differences = Differences()
        for key, op in self._saved.items():
            if key not in stored.shapes:
                differences.missing.append(key)
            elif op is not None and (shape := _variable_shape(op.inputs[0].op)) is not None:
                differences.compare_shapes(key, stored.shapes[key], shape)
        if self._saved and not stored.has_objects:
            differences.unexpected = stored.unexpected(self._saved)
        differences.check()
        saver = self.meta.saver_def
        try:
            session.run(saver.restore_op_name, {saver.filename_tensor_name: stored.prefix})
        except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError) as error:
            raise EvaluationError(f"the variables do not fit the stored graph: {first_cause(error)}") from error
        if self._job.weights == "ema" and None in self._saved.values():
            restore_by_name(session, stored, ema=True)  # Only the variables know how they are partitioned.
        elif self._job.weights == "ema":
            averages = {op: found for name, op in self._saved.items() if op and (found := stored.average_of(name))}
            if not averages:
                raise EvaluationError(NO_AVERAGES)
            session.run(list(averages), {op.inputs[1]: stored.read(key) for op, key in averages.items()})

    def start_ops(self) -> list[Any]:
        """What a new session runs after the restore: a SavedModel's own op, or locals and tables."""
        if self.meta is not None and "__saved_model_init_op" in self.meta.signature_def:
            name = self.meta.signature_def["__saved_model_init_op"].outputs["__saved_model_init_op"].name
            ops = [self.element(name, "signature", tensor=False)]
        else:
            ops = self.graph.get_collection("saved_model_main_op") or self.graph.get_collection("legacy_init_op")
        own = [op for op in ops if getattr(op, "type", "") != "NoOp" or op.control_inputs]
        local = (*self.graph.get_collection("local_variables"), *self.graph.get_collection("metric_variables"))
        # Read back from a file, a collection of unknown kind holds bytes or tensors.
        variables = list({v.name: v.initializer for v in local if hasattr(v, "initializer")}.values())
        return [*variables, *(own or self.graph.get_collection("table_initializer"))]

    def start(self, session: Any, checkpoint: CheckpointCopy, constants: dict[Any, Any]) -> None:
        assets = list(self.meta.asset_file_def) if self.meta else []
        if self.meta and not assets and "saved_model_assets" in self.meta.collection_def:
            assets = [
                internals.AssetFileDef.FromString(a.value)
                for a in self.meta.collection_def["saved_model_assets"].any_list.value
            ]
        feeds = {
            asset.tensor_info.name: str(checkpoint.path / "assets" / Path(asset.filename).name) for asset in assets
        }
        session.run(self.start_ops(), {**feeds, **constants})


def _variable_shape(op: Any) -> list[int] | None:
    shape = tf.TensorShape(op.get_attr("shape")) if op.type in VARIABLE_OPS else tf.TensorShape(None)
    # The oldest variable op cannot tell a scalar from an unknown shape.
    return shape.as_list() if shape.is_fully_defined() and (shape.rank or op.type != "Variable") else None


def first_cause(error: Exception) -> str:
    """TensorFlow wraps the cause in stack traces."""
    lines = [line.strip() for line in getattr(error, "message", str(error)).splitlines()]
    noise = (
        "File ",
        "Detected at node",
        "Graph execution error",
        "Node:",
        "[[",
        "Original stack",
        "2 root error",
        "<stack",
    )
    return next((line for line in lines if line and not line.startswith(noise)), describe(error))[:400]


def restore_by_name(session: Any, stored: StoredVariables, *, ema: bool) -> None:
    keys, differences, used, feeds = stored.keys_by_name(), Differences(), set(), {}
    variables, averaged = session.graph.get_collection("variables"), False
    for variable in variables:
        part = internals.slice_info(variable)
        name = part.full_name if part else variable.op.name
        if (key := keys.get(name)) is None:
            differences.missing += [] if name == "global_step" else [name]
            continue
        used.add(key)
        differences.compare_shapes(name, stored.shapes[key], part.full_shape if part else variable.shape)
        if ema and (average := stored.average_of(name)):
            key, averaged = average, True
        if not differences:
            value = stored.read(key)
            if part:
                value = value[
                    tuple(slice(at, at + size) for at, size in zip(part.var_offset, part.var_shape, strict=True))
                ]
            feeds[variable.initializer] = value
    if any(variable.op.name != "global_step" for variable in variables):
        differences.unexpected = stored.unexpected(used)
    differences.check()
    if ema and not averaged:
        raise EvaluationError(NO_AVERAGES)
    # Two variables may start from the same tensor, which can be fed only one value at a time.
    is_shared = len({op.inputs[1].name for op in feeds}) < len(feeds)
    for group in [[op] for op in feeds] if is_shared else [list(feeds)]:
        session.run(group, {op.inputs[1]: feeds[op] for op in group})
