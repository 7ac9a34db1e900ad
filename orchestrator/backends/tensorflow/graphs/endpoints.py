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
    """The tensors of a graph that a job feeds and fetches."""

    inputs: dict[str, Any]
    # These two are keyed as the job's `scored_outputs` are.
    outputs: dict[str, Any]
    output_names: dict[str, str]
    # These are the names of the declared outputs that the job does not score.
    other_outputs: list[str]
    # These values are fed with every batch.
    constants: dict[Any, Any]


def signatures(stored: StoredGraph) -> dict[str, Any]:
    """Returns a stored graph's signatures by name, without TensorFlow's internal ones."""
    if not stored.meta:
        return {}
    return {name: signature for name, signature in stored.meta.signature_def.items() if not name.startswith("__")}


def placeholders(ops: Any) -> list[Any]:
    """Returns the tensors of the placeholders among these ops, without handles and those that only training needs."""
    candidates = (
        op for op in ops if op.type in ("Placeholder", "PlaceholderV2") and not TRAINING_SCOPE.search(op.name)
    )
    return [op.outputs[0] for op in internals.in_order_of_creation(candidates) if op.outputs[0].dtype != tf.resource]


def _is_data(tensor: Any) -> bool:
    """Returns whether a placeholder looks as if it takes data, rather than a setting such as a dropout rate."""
    is_switch = tensor.shape.rank is None and (tensor.dtype == tf.bool or re.search("keep|drop|rate|^lr", tensor.name))
    return tensor.shape.rank != 0 and not is_switch


def _data_tensors(ops: list[Any]) -> list[Any]:
    """Returns the tensors through which data may enter a graph, from placeholders or from an input pipeline."""
    return [*filter(_is_data, placeholders(ops)), *_pipeline_tensors(ops)]


def _forward_tensors(graph: Any, inputs: list[Any]) -> dict[Any, Any]:
    """Returns, by op, the floating-point tensors that follow from weights and from exactly these inputs.

    Without `inputs`, any single source of data will do. A loss has two, since it also depends on the labels.
    """
    ops = graph.get_operations()
    data_names = {tensor.name for tensor in (*inputs, *_data_tensors(ops))}
    input_names = {tensor.name for tensor in inputs}
    sources: dict[Any, set[str]] = {}
    learned: set[Any] = set()
    forward = {}
    for op in ops:
        if TRAINING_SCOPE.search(op.name) or op.type in ("Shape", "ShapeN", "Size", "Rank"):
            continue
        op_sources: set[str] = set()
        for tensor in op.inputs:
            if tensor.name in data_names:
                op_sources.add(tensor.name)
            else:
                op_sources.update(sources.get(tensor.op, ()))
        sources[op] = op_sources
        if op.type in VARIABLE_OPS or any(tensor.op in learned for tensor in op.inputs):
            learned.add(op)
        has_right_sources = op_sources == input_names if input_names else len(op_sources) == 1
        if op in learned and has_right_sources and op.outputs:
            output = op.outputs[0]
            if output.dtype.is_floating and output.shape.rank != 0:
                forward[op] = output
    return forward


def _is_surely_output(tensor: Any) -> bool:
    """Returns whether a tensor is a softmax, or an activation that only ops such as ArgMax use."""
    if tensor.op.type not in _ACTIVATIONS:
        return False
    return tensor.op.type == "Softmax" or all(consumer.type in _VERDICTS for consumer in tensor.consumers())


def output_candidates(graph: Any, inputs: list[Any]) -> tuple[list[Any], bool]:
    """Returns the last tensors that follow from weights and inputs alone, and whether one is surely the output."""
    forward = _forward_tensors(graph, inputs)
    last = []
    for op, tensor in forward.items():
        if not any(consumer in forward for output in op.outputs for consumer in output.consumers()):
            last.append(tensor)
    if len(last) == 1 and _is_surely_output(last[0]):
        return last, True
    # A loss often ends in a reshape or a logarithm of the real output, which is then worth listing too.
    nearby = [tensor for end in last for tensor in (end, *end.op.inputs)]
    activations = [tensor for tensor in nearby if tensor.op in forward and tensor.op.type in _ACTIVATIONS]
    by_name = {tensor.name: tensor for tensor in (*activations, *last)}
    return list(by_name.values()), False


def _from_builder(stored: StoredGraph) -> tuple[Any, Any]:
    """Returns the inputs and the outputs that the job's builder returned, each by name."""
    built = stored.built
    if hasattr(built, "inputs") and hasattr(built, "outputs") and not tf.is_tensor(built):
        built = built.inputs, built.outputs
    if isinstance(built, tuple) and len(built) == 2:
        inputs, outputs = built
    else:
        inputs = None
        outputs = built

    def by_name(tensors: Any) -> dict[str, Any]:
        if isinstance(tensors, dict):
            named = tensors
        else:
            named = {getattr(tensor, "name", ""): tensor for tensor in tf.nest.flatten(tensors) if tensor is not None}
        if not all(isinstance(tensor, tf.Tensor) for tensor in named.values()):
            raise EvaluationError(
                "a TensorFlow 1 Saver wrote this checkpoint, so `model` must build a "
                "tf.compat.v1 graph and return (inputs, output)"
            )
        return named

    return by_name(inputs), by_name(outputs)


def _is_for_evaluation(stored: StoredGraph, available: dict[str, Any]) -> bool:
    """Returns whether the graph was exported for evaluation, so that its signature takes labels too.

    TensorFlow Model Analysis and an Estimator's EVAL mode export such graphs.
    """
    return "eval" in stored.meta.meta_info_def.tags and "eval" in available


def _evaluation_export_error(stored: StoredGraph, available: dict[str, Any]) -> EvaluationError:
    """Returns the error for an export for evaluation, which lists the tensors that the job could name."""
    signature = available["eval"]
    predictions = [info.name for key, info in sorted(signature.outputs.items()) if key.startswith("predictions")]
    features = [info.name for key, info in sorted(signature.inputs.items()) if key.startswith(("features", "inputs"))]
    inputs = _list_tensors(stored.element(name, "signature") for name in features if name)
    outputs = _list_tensors(stored.element(name, "signature") for name in predictions if name)
    return EvaluationError(
        "this is an export for evaluation, as TensorFlow Model Analysis writes it, and has no serving signature; "
        f"watch the serving export, or set `output` to one of: {outputs}; and `inputs` to those it needs of: {inputs}"
    )


def _from_signature(stored: StoredGraph, job: PredictingJob) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the inputs and the outputs of the job's signature, each by name. Both are empty if it uses none."""
    available = signatures(stored)
    lacks_default = "signature" not in job.model_fields_set and job.signature not in available
    names_tensors = lacks_default and (job.output or job.scored_outputs[0]) and job.inputs
    if not available or names_tensors:
        return {}, {}
    if lacks_default and _is_for_evaluation(stored, available):
        raise _evaluation_export_error(stored, available)
    name = None if lacks_default else job.signature
    signature = available[choose("signature", name, list(available), "signature")]
    return signature_tensors(stored, signature.inputs), signature_tensors(stored, signature.outputs)


def signature_tensors(stored: StoredGraph, side: Any) -> dict[str, Any]:
    """Returns the tensors of a signature's inputs, or of its outputs, by their sorted keys."""
    return {key: stored.element(side[key].name, "signature") for key in sorted(side)}


def _pipeline_tensors(ops: Any) -> list[Any]:
    """Returns the tensors that these ops take from queues and iterators."""
    readers = (op for op in internals.in_order_of_creation(ops) if op.type.startswith(_PIPELINE_OPS))
    return [tensor for op in readers for tensor in op.outputs]


def _list_tensors(tensors: Any) -> str:
    """Describes tensors for a message, with their shapes and types."""
    return short_list((port_of(tensor.name, tensor) for tensor in tensors), 12) or "(none were found)"


def refuse_pipeline(path: set[Any], op_types: set[str]) -> None:
    """Raises EvaluationError if the output reads from a queue or an iterator."""
    if any(op.startswith(_PIPELINE_OPS) for op in op_types):
        raise EvaluationError(
            'the output reads from an input pipeline; use kind = "graph", or set `inputs` to what the data '
            f"replaces among: {_list_tensors(_pipeline_tensors(path))}"
        )


def _guess_output(graph: Any, inputs: dict[str, Any]) -> Any:
    """Returns the tensor that is surely the output, or raises an EvaluationError that lists the candidates."""
    ops = graph.get_operations()
    candidates, is_sure = output_candidates(graph, list(inputs.values()))
    if is_sure:
        return candidates[0]
    data = _data_tensors(ops)
    raise EvaluationError(
        f"cannot tell which tensor is the output; set `output` to one of: {_list_tensors(candidates)}; "
        f"the candidates for `inputs` are: {_list_tensors(data)}"
    )


def _find_output(stored: StoredGraph, known: dict[str, Any], wanted: str | None, key: str) -> tuple[str, Any]:
    """Returns the name and the tensor of an output, which is one of the `known` ones or any in the graph."""
    if wanted is not None and wanted not in known and (":" in wanted or not known):
        return wanted, stored.element(wanted, key)
    name = choose("output", wanted, list(known), key)
    return name, known[name]


def _unfed_error(unfed: list[Any]) -> EvaluationError:
    example = "false" if unfed[0].dtype == tf.bool else "1.0"
    return EvaluationError(
        f"the output also needs {short_list(port_of(tensor.name, tensor) for tensor in unfed)}; "
        f'give a constant, as in feed = {{ "{unfed[0].name}" = {example} }}, or add it to `inputs`'
    )


def find_endpoints(stored: StoredGraph, job: PredictingJob) -> Endpoints:
    """Finds the tensors that a job feeds and scores. Raises EvaluationError if they are unclear or do not suffice.

    What the job names comes first, then what the builder or the signature declares, and then a guess.
    """
    known_inputs, known_outputs = _from_builder(stored) if stored.meta is None else _from_signature(stored, job)
    constants = stored.feeds({key: tensor.name for key, tensor in known_inputs.items()})
    names = list(job.inputs.values() if isinstance(job.inputs, dict) else job.inputs)
    inputs = {name: known_inputs[name] if name in known_inputs else stored.element(name, "inputs") for name in names}
    outputs = {}
    output_names = {}
    for key in job.scored_outputs:
        if known_outputs or key or job.output is not None:
            job_key = "metrics" if key else "output"
            output_names[key], outputs[key] = _find_output(stored, known_outputs, key or job.output, job_key)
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
        raise _unfed_error(unfed)
    if not inputs:
        refuse_pipeline(needed, {op.type for op in needed})
        raise EvaluationError(
            f"{short_list(output_names.values())} depends on no placeholder; "
            "set `inputs` to the tensor that the data replaces"
        )
    constants |= inference_switches(needed, [*constants, *inputs.values()])
    others = [name for name in known_outputs if name not in output_names.values()]
    return Endpoints(inputs, outputs, output_names, others, constants)
