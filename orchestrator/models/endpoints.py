"""Finds a graph's inputs and its output, or lists the candidates."""

import re
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from orchestrator.config.schema import Job
from orchestrator.errors import EvaluationError, short_list
from orchestrator.models.base import choose, port_of
from orchestrator.models.sessions import VARIABLE_OPS, StoredGraph, upstream
from orchestrator.models.switches import inference_switches

TRAINING_SCOPE = re.compile(
    r"(^|/)(gradients|gradient_tape|save|init|report_uninitialized_variables|Adam|Momentum|RMSProp|RMSprop|Adagrad"
    r"|Adadelta|Ftrl|SGD|GradientDescent|Initializer|ExponentialMovingAverage|beta\d_power|saver_filename)(_\d+)?(/|$)"
)
_VERDICTS = ("ArgMax", "TopKV2", "InTopK", "InTopKV2", "HistogramSummary")
_ACTIVATIONS = ("Softmax", "Sigmoid", "BiasAdd", "Add", "AddV2", "MatMul", "Tanh", "Identity")


@dataclass
class Endpoints:
    inputs: dict[str, Any]
    output: Any
    constants: dict[Any, Any]


def signatures(stored: StoredGraph) -> dict[str, Any]:
    return (
        {name: s for name, s in stored.meta.signature_def.items() if not name.startswith("__")} if stored.meta else {}
    )


def placeholders(ops: Any) -> list[Any]:
    found = (op for op in ops if op.type in ("Placeholder", "PlaceholderV2") and not TRAINING_SCOPE.search(op.name))
    return [op.outputs[0] for op in sorted(found, key=lambda op: op._id) if op.outputs[0].dtype != tf.resource]


def _is_data(tensor: Any) -> bool:
    is_switch = tensor.shape.rank is None and (tensor.dtype == tf.bool or re.search("keep|drop|rate|^lr", tensor.name))
    return tensor.shape.rank != 0 and not is_switch


def output_candidates(graph: Any, given: list[Any]) -> tuple[list[Any], bool]:
    """The last tensors that follow from weights and inputs alone, and whether a lone one is surely the output."""
    sources: dict[Any, frozenset[str]] = {}
    learned: set[Any] = set()
    data = {tensor.name for tensor in (*given, *filter(_is_data, placeholders(graph.get_operations())))}
    wanted, pure = {tensor.name for tensor in given}, {}
    for op in graph.get_operations():
        if TRAINING_SCOPE.search(op.name) or op.type in ("Shape", "ShapeN", "Size", "Rank"):
            continue
        feeding = (frozenset([t.name]) if t.name in data else sources.get(t.op, frozenset()) for t in op.inputs)
        sources[op] = frozenset().union(*feeding)
        if op.type in VARIABLE_OPS or any(tensor.op in learned for tensor in op.inputs):
            learned.add(op)
        has_right_sources = sources[op] == wanted if wanted else len(sources[op]) == 1
        if (
            op in learned
            and has_right_sources
            and op.outputs
            and op.outputs[0].dtype.is_floating
            and op.outputs[0].shape.rank != 0
        ):
            pure[op] = op.outputs[0]
    last = [
        tensor
        for tensor in pure.values()
        if not any(user in pure for out in tensor.op.outputs for user in out.consumers())
    ]
    is_sure = (
        len(last) == 1
        and last[0].op.type in _ACTIVATIONS
        and (last[0].op.type == "Softmax" or all(user.type in _VERDICTS for user in last[0].consumers()))
    )
    # A loss often ends in a reshape or a logarithm of the real output, which is then worth listing too.
    near = [t for tensor in last for t in (tensor, *tensor.op.inputs) if t.op in pure and t.op.type in _ACTIVATIONS]
    return last if is_sure else list({tensor.name: tensor for tensor in (*near, *last)}.values()), is_sure


def _from_builder(stored: StoredGraph) -> tuple[Any, Any]:
    built = stored.built
    if hasattr(built, "inputs") and hasattr(built, "outputs") and not tf.is_tensor(built):
        built = built.inputs, built.outputs
    inputs, outputs = built if isinstance(built, tuple) and len(built) == 2 else (None, built)

    def by_name(tensors: Any) -> dict[str, Any]:
        named = (
            tensors
            if isinstance(tensors, dict)
            else {getattr(t, "name", ""): t for t in tf.nest.flatten(tensors) if t is not None}
        )
        if not all(isinstance(tensor, tf.Tensor) for tensor in named.values()):
            raise EvaluationError(
                "a TensorFlow 1 Saver wrote this checkpoint, so `model` must build a "
                "tf.compat.v1 graph and return (inputs, output)"
            )
        return named

    return by_name(inputs), by_name(outputs)


def _from_signature(stored: StoredGraph, job: Job) -> tuple[dict[str, Any], dict[str, Any]]:
    available = signatures(stored)
    is_default = "signature" not in job.model_fields_set
    by_tensor_names = is_default and job.signature not in available and job.output and job.inputs
    if not available or by_tensor_names:
        return {}, {}
    name = job.signature if job.signature in available or not is_default else None
    signature = available[choose("signature", name, list(available), "signature")]
    inputs, outputs = (
        {key: stored.element(side[key].name, "signature") for key in sorted(side)}
        for side in (signature.inputs, signature.outputs)
    )
    return inputs, outputs


def find_endpoints(stored: StoredGraph, job: Job) -> Endpoints:
    known_inputs, known_outputs = _from_builder(stored) if stored.meta is None else _from_signature(stored, job)
    constants = stored.feeds({key: tensor.name for key, tensor in known_inputs.items()})
    names = list(job.inputs.values() if isinstance(job.inputs, dict) else job.inputs)
    inputs = {name: known_inputs[name] if name in known_inputs else stored.element(name, "inputs") for name in names}
    if job.output is not None and job.output not in known_outputs and (":" in job.output or not known_outputs):
        output = stored.element(job.output, "output")
    elif known_outputs:
        output = known_outputs[choose("output", job.output, list(known_outputs), "output")]
    else:
        candidates, is_sure = output_candidates(stored.graph, list(inputs.values()))
        if not is_sure:
            data = [port_of(t.name, t) for t in placeholders(stored.graph.get_operations()) if _is_data(t)]
            raise EvaluationError(
                f"cannot tell which tensor is the output; set `output` to one of: "
                f"{short_list((port_of(t.name, t) for t in candidates), 12)}; "
                f"the candidates for `inputs` are: {short_list(data, 12)}"
            )
        output = candidates[0]
    fed = {tensor.name for tensor in constants}
    if not inputs:
        inputs = {key: tensor for key, tensor in known_inputs.items() if tensor.name not in fed and _is_data(tensor)}
    needed = upstream([output.op], [*inputs.values(), *constants])
    unfed = [tensor for tensor in placeholders(needed) if tensor.name not in fed]
    if not inputs:
        inputs = {tensor.name: tensor for tensor in unfed if _is_data(tensor)}
        unfed = [tensor for tensor in unfed if not _is_data(tensor)]
    if unfed:
        example = "false" if unfed[0].dtype == tf.bool else "1.0"
        raise EvaluationError(
            f"the output also needs {short_list(port_of(t.name, t) for t in unfed)}; "
            f'give a constant, as in feed = {{ "{unfed[0].name}" = {example} }}, or add it to `inputs`'
        )
    if not inputs:
        raise EvaluationError(
            f"{output.name} depends on no placeholder; set `inputs` to the tensor that the data replaces"
        )
    return Endpoints(inputs, output, constants | inference_switches(needed, [*constants, *inputs.values()]))
