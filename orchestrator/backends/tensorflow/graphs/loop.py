"""Finds the ops of a `graph` job, and opens sessions that are ready to run them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import tensorflow as tf

from orchestrator.backends.tensorflow.graphs import protos
from orchestrator.backends.tensorflow.graphs.sessions import StoredGraph, op_of, upstream
from orchestrator.backends.tensorflow.graphs.switches import inference_switches, refuse_fixed_batch_normalisation
from orchestrator.config.jobs import GraphJob
from orchestrator.core.errors import EvaluationError, JobError, short_list
from orchestrator.protocol.messages import CheckpointCopy

_INPUT_OPS = ("QueueDequeue", "IteratorGetNext", "ReaderRead", "PyFunc", "EagerPyFunc")
_STOP_SECONDS = 5


def _returned_ops(built: Any) -> tuple[Any, Any]:
    """Returns the `eval_ops` and `final_ops` in what a builder returned, with None for what it lacks."""
    if isinstance(built, dict) and built.keys() & {"eval_ops", "final_ops"}:
        return built.get("eval_ops"), built.get("final_ops")
    if isinstance(built, tuple) and len(built) == 2 and isinstance(built[1], dict):
        return built
    # A dict may hold what `tf.compat.v1.metrics` return, which is a value and its update.
    if isinstance(built, dict) and built and all(isinstance(pair, tuple) and len(pair) == 2 for pair in built.values()):
        return [update for _, update in built.values()], {name: value for name, (value, _) in built.items()}
    return None, None


class GraphLoop:
    """The ops that a `graph` job runs: `init_ops` first, `eval_ops` for each batch, and `final_ops` at the end."""

    def __init__(self, stored: StoredGraph, job: GraphJob) -> None:
        self.stored = stored
        self.num_evals = job.num_evals
        self.session: Any = None
        eval_ops, final_ops = _returned_ops(stored.built)
        returned_eval_ops = [op for op in tf.nest.flatten(eval_ops) if op is not None]
        # The ops that the job names take precedence over those that its builder returned.
        named_eval_ops = [op for name in job.eval_ops for op in self._find_elements(name, "eval_ops")]
        named_final_ops = {name: self._find_value(tensor) for name, tensor in job.final_ops.items()}
        self.eval_ops = named_eval_ops or returned_eval_ops
        self.final_ops = named_final_ops or dict(final_ops or {})
        if not self.final_ops:
            raise JobError(f"set `final_ops`, or have {job.builder} return (eval_ops, final_ops)")
        self.constants = stored.feeds()
        self.path = upstream(map(op_of, [*self.eval_ops, *self.final_ops.values()]), self.constants)
        self.constants |= inference_switches(self.path, self.constants)
        refuse_fixed_batch_normalisation(self.path)
        ops = protos.reachable_ops(stored.graph_def, [op.node_def for op in self.path])
        if self.eval_ops and not job.num_evals and not any(op.startswith(_INPUT_OPS) for op in ops):
            raise JobError("`eval_ops` read no queue or iterator, so their input never ends; set `num_evals`")
        init_ops = [op for name in job.init_ops for op in self._find_elements(name, "init_ops")]
        self._init_ops = init_ops or self._iterator_initialisers()

    def _find_elements(self, name: str, key: str) -> list[Any]:
        """Returns what a name stands for: an entry of the builder's dict, a collection, an op or a tensor."""
        if isinstance(self.stored.built, dict) and name in self.stored.built:
            return tf.nest.flatten(self.stored.built[name])
        return self.stored.graph.get_collection(name) or [self.stored.element(name, key, tensor=False)]

    def _find_value(self, name: str) -> Any:
        """Returns the tensor to fetch for a name in `final_ops`."""
        element = self._find_elements(name, "final_ops")[0]
        if isinstance(element, tf.Operation):
            element = self.stored.element(element.name, "final_ops")
        if getattr(element, "dtype", None) == tf.resource:  # A variable's own name stands for its handle.
            with self.stored.graph.as_default():
                return tf.raw_ops.ReadVariableOp(resource=element, dtype=element.op.get_attr("dtype"))
        return element

    def _iterator_initialisers(self) -> list[Any]:
        """Returns the ops that start the job's iterators. Raises EvaluationError if an iterator has several."""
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
        """Returns the queue runners that feed the job's ops, directly or through other queues.

        The others must not start, since a stored training pipeline may name files that were deleted long ago.
        """
        waiting = self.stored.graph.get_collection("queue_runners")
        needed = set(self.path)
        chosen: list[Any] = []
        while True:
            feeding = [
                runner for runner in waiting if op_of(getattr(runner.queue, "queue_ref", runner.queue)) in needed
            ]
            if not feeding:
                return chosen
            chosen += feeding
            waiting = [runner for runner in waiting if runner not in feeding]
            needed |= upstream(op_of(op) for runner in feeding for op in runner.enqueue_ops)

    @contextmanager
    def started(self, checkpoint: CheckpointCopy, *, optimise: bool = True) -> Iterator[tuple[Any, Any]]:
        """Yields a restored session whose input has been started, and the coordinator of its threads.

        Each pass needs a new session, since a queue that has closed stays closed.
        """
        coordinator = tf.train.Coordinator()
        with closing(self.stored.session(optimise=optimise)) as session:
            self.stored.restore(session, checkpoint)
            self.stored.start(session, checkpoint, self.constants)
            session.run(self._init_ops, self.constants)
            with self.stored.graph.as_default():
                runners = self._queue_runners()
                # On their own threads, a refusal would pass for the input's end.
                self.stored.require_harmless([runner.enqueue_ops for runner in runners])
                threads = []
                for runner in runners:
                    threads += runner.create_threads(session, coordinator, daemon=True, start=True)
            try:
                yield session, coordinator
            finally:
                coordinator.request_stop()
                with suppress(Exception):
                    coordinator.join(threads, _STOP_SECONDS, ignore_live_threads=True)
