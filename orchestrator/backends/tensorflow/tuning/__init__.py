"""Makes a traced function quicker, by rules that look at its graph and never at a clock.

For each checkpoint, the result must first agree with the model as it was written, on a few examples.
"""

import math
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends.shared import onednn
from orchestrator.backends.tensorflow.graphs import protos
from orchestrator.backends.tensorflow.tuning import attention, copying, layout, precision
from orchestrator.backends.tensorflow.tuning.folding import Folding
from orchestrator.backends.tensorflow.tuning.splitting import Split, piece_size
from orchestrator.backends.tensorflow.tuning.unwrapping import Unwrapping
from orchestrator.core.errors import describe
from orchestrator.runtime.arrays import agree

# They run as two pieces of two, which shows whether examples affect each other.
_TRIED_EXAMPLES = 4


class Tuned:
    """A quicker stand-in for a trace without state or randomness.

    The trace's arguments are dense and share their first dimension. The first `inputs` of them are the model's.
    `as_written` runs the trace unchanged.
    """

    def __init__(
        self, trace: Any, as_written: Callable[..., Any], *, inputs: int, may_split: bool, log: Callable[[str], None]
    ) -> None:
        self._as_written = as_written
        self._inputs = inputs
        self._log = log
        self._structure = trace.structured_outputs
        self._lock = threading.Lock()
        self.begin()
        graph_def = trace.graph.as_graph_def()
        self._ops = copying.live_ops(trace)
        self._is_slow_for_one = onednn.is_slow_for_one_example(protos.reachable_ops(graph_def, list(graph_def.node)))
        has_half_precision = any(tensor.dtype in precision.HALVES for op in self._ops for tensor in op.outputs)
        self._tolerance = 3e-2 if has_half_precision else 1e-3
        # Every rewritten trace is kept, since each refers to the loops and variables of the one before.
        self._traces = [trace]
        # Without oneDNN, a grouped convolution fails once it is fused with its bias.
        if onednn.is_on():
            unwrapping = Unwrapping(graph_def)
            if unwrapping.functions:
                self._rewrite(unwrapping)
        if layout.is_called_for(self._ops):
            self._rewrite(layout.ChannelsLast())
        if precision.is_called_for(self._ops):
            self._rewrite(precision.in_float32)
        if attention.is_called_for(self._ops):
            self._rewrite(attention.as_matrix_product)
        self._folding = Folding(self._traces[-1], self._ops)
        if self._folding.chains:
            self._rewrite(self._folding)
        self._piece_size = piece_size(self._ops) if may_split else math.inf

    def _rewrite(self, rule: copying.Rule) -> None:
        """Copies the latest trace through a rule, and makes the copy the latest."""
        last = self._traces[-1]
        self._traces.append(copying.part_of(last, copying.arguments_of(last), self._ops, last.outputs, rule))
        self._ops = copying.live_ops(self._traces[-1])

    @cached_property
    def _split(self) -> Split:
        return Split(self._traces[-1], self._inputs)

    def begin(self) -> None:
        """Forgets the last check, since the weights may have changed."""
        self._is_right = True
        self._examples_tried = 0

    def __call__(self, *tensors: Any) -> Any:
        count = len(tensors[0])
        # Two pieces gain less than it costs to join them.
        size = self._piece_size if count > 2 * self._piece_size else math.inf
        is_quicker = len(self._traces) > 1 or size < count or (count == 1 and self._is_slow_for_one)
        if is_quicker and self._passes_check(tensors):
            try:
                return tf.nest.pack_sequence_as(self._structure, self._split(list(tensors), size))
            except tf.errors.InvalidArgumentError:
                pass  # The pieces' results may differ in shape. A fault in the data is raised again below.
        return self._as_written(*tensors)

    def _passes_check(self, tensors: tuple) -> bool:
        """Returns whether the tuned trace agrees with the model as written, and checks that if it is due."""
        with self._lock:
            # A batch that is too short must repeat its examples, and then says nothing of longer ones.
            distinct = min(len(tensors[0]), _TRIED_EXAMPLES)
            if self._is_right and self._examples_tried < distinct:
                self._examples_tried = distinct
                if problem := self._problem(tensors):
                    self._log(f"the model runs as written, in whole batches, which may be slower: {problem}")
                self._is_right = not problem
            return self._is_right

    def _problem(self, tensors: tuple) -> str | None:
        """Refreshes the folded weights, runs both forms on a few examples, and returns what is wrong, or None."""
        rows = np.linspace(0, len(tensors[0]) - 1, _TRIED_EXAMPLES).round().astype(int)
        few = [tf.gather(tensor, rows) for tensor in tensors]
        try:
            self._folding.refresh()
            pairs = list(zip(tf.nest.flatten(self._as_written(*few)), self._split(few, 2), strict=True))
        except Exception as error:
            return describe(error, 200)
        is_same = all(agree(np.asarray(a), np.asarray(b), self._tolerance) for a, b in pairs)
        return None if is_same else "its outputs would differ, as with NaN or when examples affect each other"
