"""Finds a graph's inputs and its output, or lists the candidates."""

import re
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from orchestrator.backends.model import choose
from orchestrator.backends.shared.inputs import port_of
from orchestrator.backends.tensorflow import internals
from orchestrator.backends.tensorflow.graphs.sessions import VARIABLE_OPS, StoredGraph, upstream
from orchestrator.backends.tensorflow.graphs.switches import inference_switches
from orchestrator.config.jobs import PredictingJob
from orchestrator.core.errors import EvaluationError, short_list

TRAINING_SCOPE = re.compile(
    r"(^|/)(gradients|gradient_tape|save|init|report_uninitialized_variables|Adam|Momentum|RMSProp|RMSprop|Adagrad"
    r"|Adadelta|Ftrl|SGD|GradientDescent|Initializer|ExponentialMovingAverage|beta\d_power|saver_filename)(_\d+)?(/|$)"
)
_VERDICTS = ("ArgMax", "TopKV2", "InTopK", "InTopKV2", "HistogramSummary")
_PIPELINE_OPS = ("QueueDequeue", "IteratorGetNext")
_ACTIVATIONS = ("Softmax", "Sigmoid", "BiasAdd", "Add", "AddV2", "MatMul", "Tanh", "Identity")


@dataclass
class Endpoints:
    inputs: dict[str, Any]
    # These two are keyed as the job's `scored_outputs` are.
    outputs: dict[str, Any]
    output_names: dict[str, str]
    other_outputs: list[str]
    constants: dict[Any, Any]


def signatures(stored: StoredGraph) -> dict[str, Any]:
    return (
        {name: s for name, s in stored.meta.signature_def.items() if not name.startswith("__")} if stored.meta else {}
    )


def placeholders(ops: Any) -> list[Any]:
    found = (op for op in ops if op.type in ("Placeholder", "PlaceholderV2") and not TRAINING_SCOPE.search(op.name))
    return [op.outputs[0] for op in internals.in_order_of_creation(found) if op.outputs[0].dtype != tf.resource]


def _is_data(tensor: Any) -> bool:
    is_switch = tensor.shape.rank is None and (tensor.dtype == tf.bool or re.search("keep|drop|rate|^lr", tensor.name))
    return tensor.shape.rank != 0 and not is_switch


def output_candidates(graph: Any, given: list[Any]) -> tuple[list[Any], bool]:
    """The last tensors that follow from weights and inputs alone, and whether a lone one is surely the output."""
    sources: dict[Any, frozenset[str]] = {}
    learned: set[Any] = set()
    ops = graph.get_operations()
    data = {tensor.name for tensor in (*given, *filter(_is_data, placeholders(ops)), *_pipeline_tensors(ops))}
    wanted, pure = {tensor.name for tensor in given}, {}
    for op in ops:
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


def _is_for_evaluation(stored: StoredGraph, available: dict[str, Any]) -> bool:
    """As TensorFlow Model Analysis and an Estimator's EVAL mode export it: its signature takes labels too."""
    return "eval" in stored.meta.meta_info_def.tags and "eval" in available


def _evaluation_export(stored: StoredGraph, available: dict[str, Any]) -> EvaluationError:
    signature = available["eval"]
    predictions = [info.name for key, info in sorted(signature.outputs.items()) if key.startswith("predictions")]
    features = [info.name for key, info in sorted(signature.inputs.items()) if key.startswith(("features", "inputs"))]
    inputs, outputs = (
        _listed(stored.element(name, "signature") for name in names if name) for names in (features, predictions)
    )
    return EvaluationError(
        "this is an export for evaluation, as TensorFlow Model Analysis writes it, and has no serving signature; "
        f"watch the serving export, or set `output` to one of: {outputs}; and `inputs` to those it needs of: {inputs}"
    )


def _from_signature(stored: StoredGraph, job: PredictingJob) -> tuple[dict[str, Any], dict[str, Any]]:
    available = signatures(stored)
    is_default = "signature" not in job.model_fields_set
    by_tensor_names = (
        is_default and job.signature not in available and (job.output or job.scored_outputs[0]) and job.inputs
    )
    if not available or by_tensor_names:
        return {}, {}
    if is_default and job.signature not in available and _is_for_evaluation(stored, available):
        raise _evaluation_export(stored, available)
    name = job.signature if job.signature in available or not is_default else None
    signature = available[choose("signature", name, list(available), "signature")]
    inputs, outputs = (
        {key: stored.element(side[key].name, "signature") for key in sorted(side)}
        for side in (signature.inputs, signature.outputs)
    )
    return inputs, outputs


def _pipeline_tensors(ops: Any) -> list[Any]:
    found = (op for op in internals.in_order_of_creation(ops) if op.type.startswith(_PIPELINE_OPS))
    return [tensor for op in found for tensor in op.outputs]


def _listed(tensors: Any) -> str:
    return short_list((port_of(tensor.name, tensor) for tensor in tensors), 12) or "(none were found)"


def refuse_pipeline(path: set[Any], op_types: set[str]) -> None:
    if any(op.startswith(_PIPELINE_OPS) for op in op_types):
        raise EvaluationError(
            'the output reads from an input pipeline; use kind = "graph", or set `inputs` to what the data '
            f"replaces among: {_listed(_pipeline_tensors(path))}"
        )


def _guess_output(graph: Any, inputs: dict[str, Any]) -> Any:
    ops = graph.get_operations()
    candidates, is_sure = output_candidates(graph, list(inputs.values()))
    if is_sure:
        return candidates[0]
    data = [*filter(_is_data, placeholders(ops)), *_pipeline_tensors(ops)]
    raise EvaluationError(
        f"cannot tell which tensor is the output; set `output` to one of: {_listed(candidates)}; "
        f"the candidates for `inputs` are: {_listed(data)}"
    )


def _find_output(stored: StoredGraph, known: dict[str, Any], wanted: str | None, key: str) -> tuple[str, Any]:
    if wanted is not None and wanted not in known and (":" in wanted or not known):
        return wanted, stored.element(wanted, key)
    name = choose("output", wanted, list(known), key)
    return name, known[name]


def find_endpoints(stored: StoredGraph, job: PredictingJob) -> Endpoints:
    known_inputs, known_outputs = _from_builder(stored) if stored.meta is None else _from_signature(stored, job)
    constants = stored.feeds({key: tensor.name for key, tensor in known_inputs.items()})
    names = list(job.inputs.values() if isinstance(job.inputs, dict) else job.inputs)
    inputs = {name: known_inputs[name] if name in known_inputs else stored.element(name, "inputs") for name in names}
    outputs, output_names = {}, {}
    for key in job.scored_outputs:
        if known_outputs or key or job.output is not None:
            found = _find_output(stored, known_outputs, key or job.output, "metrics" if key else "output")
            output_names[key], outputs[key] = found
        else:
            outputs[key] = _guess_output(stored.graph, inputs)
            output_names[key] = outputs[key].name
    fed = {tensor.name for tensor in constants}
    if not inputs:
        inputs = {key: tensor for key, tensor in known_inputs.items() if tensor.name not in fed and _is_data(tensor)}
    needed = upstream([tensor.op for tensor in outputs.values()], [*inputs.values(), *constants])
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
        refuse_pipeline(needed, {op.type for op in needed})
        raise EvaluationError(
            f"{short_list(output_names.values())} depends on no placeholder; "
            "set `inputs` to the tensor that the data replaces"
        )
    constants |= inference_switches(needed, [*constants, *inputs.values()])
    others = [name for name in known_outputs if name not in output_names.values()]
    return Endpoints(inputs, outputs, output_names, others, constants)
