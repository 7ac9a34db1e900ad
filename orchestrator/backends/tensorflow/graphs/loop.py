"""The ops of a `graph` job, and a session that is ready to run them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import tensorflow as tf

from orchestrator.backends.tensorflow.graphs import protos
from orchestrator.backends.tensorflow.graphs.sessions import StoredGraph, upstream
from orchestrator.backends.tensorflow.graphs.switches import inference_switches, refuse_fixed_batch_normalisation
from orchestrator.config.jobs import GraphJob
from orchestrator.core.errors import EvaluationError, JobError, short_list
from orchestrator.protocol.messages import CheckpointCopy

_INPUT_OPS = ("QueueDequeue", "IteratorGetNext", "ReaderRead", "PyFunc", "EagerPyFunc")
_STOP_SECONDS = 5


def _returned_ops(built: Any) -> tuple[Any, Any]:
    if isinstance(built, dict) and built.keys() & {"eval_ops", "final_ops"}:
        return built.get("eval_ops"), built.get("final_ops")
    if isinstance(built, tuple) and len(built) == 2 and isinstance(built[1], dict):
        return built
    # As `tf.compat.v1.metrics` return them: a value and its update, by name.
    if isinstance(built, dict) and built and all(isinstance(pair, tuple) and len(pair) == 2 for pair in built.values()):
        return [update for _, update in built.values()], {name: value for name, (value, _) in built.items()}
    return None, None


def _op(element: Any) -> Any:
    return element if isinstance(element, tf.Operation) else element.op


class GraphLoop:
    def __init__(self, stored: StoredGraph, job: GraphJob) -> None:
        self.stored, self.num_evals = stored, job.num_evals
        self.session: Any = None
        eval_ops, final_ops = _returned_ops(stored.built)
        returned = [op for op in tf.nest.flatten(eval_ops) if op is not None]
        self.eval_ops = [op for name in job.eval_ops for op in self._named(name, "eval_ops")] or returned
        self.final_ops = {name: self._value(tensor) for name, tensor in job.final_ops.items()} or dict(final_ops or {})
        if not self.final_ops:
            raise JobError(f"set `final_ops`, or have {job.builder} return (eval_ops, final_ops)")
        self.constants = stored.feeds()
        self.path = upstream(map(_op, [*self.eval_ops, *self.final_ops.values()]), self.constants)
        self.constants |= inference_switches(self.path, self.constants)
        refuse_fixed_batch_normalisation(self.path)
        ops = protos.reachable_ops(stored.graph_def, [op.node_def for op in self.path])
        if self.eval_ops and not job.num_evals and not any(op.startswith(_INPUT_OPS) for op in ops):
            raise JobError("`eval_ops` read no queue or iterator, so their input never ends; set `num_evals`")
        self._init_ops = [
            op for name in job.init_ops for op in self._named(name, "init_ops")
        ] or self._iterator_initialisers()

    def _named(self, name: str, key: str) -> list[Any]:
        """An op, a tensor, a collection, or a key of the dict that the builder returned."""
        if isinstance(self.stored.built, dict) and name in self.stored.built:
            return tf.nest.flatten(self.stored.built[name])
        return self.stored.graph.get_collection(name) or [self.stored.element(name, key, tensor=False)]

    def _value(self, name: str) -> Any:
        found = self._named(name, "final_ops")[0]
        found = self.stored.element(found.name, "final_ops") if isinstance(found, tf.Operation) else found
        if getattr(found, "dtype", None) == tf.resource:  # A variable's own name stands for its handle.
            with self.stored.graph.as_default():
                return tf.raw_ops.ReadVariableOp(resource=found, dtype=found.op.get_attr("dtype"))
        return found

    def _iterator_initialisers(self) -> list[Any]:
        ops = [
            op
            for op in self.stored.graph.get_operations()
            if op.type == "MakeIterator" and op.inputs[1].op in self.path
        ]
        if ops and max(Counter(op.inputs[1].op for op in ops).values()) > 1:
            raise EvaluationError(
                "an iterator can start from several datasets; set `init_ops` to one of: "
                f"{short_list(op.name for op in ops)}"
            )
        return ops

    def _queue_runners(self) -> list[Any]:
        """Only those that feed our ops: a stored training pipeline may name files that are long gone."""
        waiting, needed, chosen = self.stored.graph.get_collection("queue_runners"), set(self.path), []
        while found := [
            runner for runner in waiting if _op(getattr(runner.queue, "queue_ref", runner.queue)) in needed
        ]:
            chosen += found
            waiting = [runner for runner in waiting if runner not in found]
            needed |= upstream(op for runner in found for op in map(_op, runner.enqueue_ops))
        return chosen

    @contextmanager
    def started(self, checkpoint: CheckpointCopy, *, optimise: bool = True) -> Iterator[tuple[Any, Any]]:
        """A new session for each pass, since a queue that has closed stays closed."""
        coordinator = tf.train.Coordinator()
        with closing(self.stored.session(optimise=optimise)) as session:
            self.stored.restore(session, checkpoint)
            self.stored.start(session, checkpoint, self.constants)
            session.run(self._init_ops, self.constants)
            with self.stored.graph.as_default():
                runners = self._queue_runners()
                # On their own threads, a refusal would pass for the input's end.
                self.stored.require_harmless([runner.enqueue_ops for runner in runners])
                threads = [
                    t
                    for runner in runners
                    for t in runner.create_threads(session, coordinator, daemon=True, start=True)
                ]
            try:
                yield session, coordinator
            finally:
                coordinator.request_stop()
                with suppress(Exception):
                    coordinator.join(threads, _STOP_SECONDS, ignore_live_threads=True)
