"""Looks into one checkpoint: `eval`, `inspect`, `graph` and `tensors`."""

import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.options import CONFIG, AsJson, ConfigFile, JobName, StateOverride
from orchestrator.cli.output import print_json, print_table, say
from orchestrator.config.document import locate_state
from orchestrator.core.errors import OrchestratorError, UsageError
from orchestrator.core.files.outputs import write_output
from orchestrator.core.formatting import printable, size
from orchestrator.core.paths import shown

if TYPE_CHECKING:
    from orchestrator.backends.interface import Contents
    from orchestrator.config.jobs import ModelJob
    from orchestrator.runtime.dumps import Dump
    from orchestrator.tools.opening import OpenedCheckpoint

_STATISTICS_COLUMNS = ("shape", "type", "min", "max", "mean", "std", "NaN", "infinite")

CheckpointPath = Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="A file, a folder or a prefix.")]
Trust = Annotated[bool, typer.Option("--trust", help="Allow Lambda layers and other code stored in the file.")]


def eval_(
    checkpoint: CheckpointPath,
    job: JobName = None,
    data: Annotated[str | None, typer.Option("--data", metavar="DATA", help="Instead of the job's own.")] = None,
    artifacts: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep predictions, dumps and other files here.")
    ] = None,
    as_json: AsJson = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Evaluate one checkpoint now. Nothing is stored."""
    from orchestrator.config.loading import choose_job, load_config
    from orchestrator.tools.oneoff import require_scores, run_once, with_data, worker_pool

    loaded = load_config(config, state_dir)
    name = choose_job(loaded, job)
    if data:
        loaded = with_data(loaded, name, data)
    with worker_pool(loaded.settings) as pool:
        report = run_once(pool, loaded, name, checkpoint, artifacts=artifacts, has_other_data=bool(data))
    for line in report.logs:
        if line.level != "output":
            say(f"{line.level}: {line.message}")
    try:
        scores = require_scores(report)
    except OrchestratorError as error:
        raise OrchestratorError(f"{shown(checkpoint)}: {error}") from None
    if as_json:
        print_json(scores)
    else:
        print_table(["metric", "value"], scores.items())


def _job_for_loading(name: str | None, trust: bool, config: Path) -> tuple["ModelJob", Path]:
    """Returns the job whose keys say how to load a checkpoint, and the folder that its paths start from."""
    from orchestrator.config.jobs import ModelJob
    from orchestrator.config.loading import choose_job, load_config
    from orchestrator.tools.opening import plain_job

    if name is None:
        return plain_job(trust=trust), Path.cwd()
    loaded = load_config(config)
    job = loaded.jobs[choose_job(loaded, name)]
    if not isinstance(job, ModelJob):
        keys = job.model_dump(include={"step", "imports", "trust"})
        job = plain_job().model_copy(update=keys)
    return job.model_copy(update={"trust": trust or job.trust}), loaded.base


def _loading_note(contents: "Contents") -> str | None:
    """Returns why a job could not load the model from this checkpoint alone, or None if it could."""
    if contents.problem:
        return contents.problem
    if not contents.has_architecture:
        return "it holds no architecture, so a job needs `model`"
    return None


def _describe_step(opened: "OpenedCheckpoint") -> str:
    if opened.step is None:
        return "none"
    source = "stored" if opened.step_source == "stored" else "from the name"
    return f"{opened.step} ({source})"


def inspect(
    checkpoint: CheckpointPath,
    job: JobName = None,
    trust: Trust = False,
    as_json: AsJson = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Show a checkpoint's format, step, variables, inputs and outputs."""
    from orchestrator.tools.opening import open_checkpoint

    loading_job, base = _job_for_loading(job, trust, config)
    with open_checkpoint(checkpoint, loading_job, base) as opened:
        contents = opened.contents
    ports_by_title = {"inputs": contents.inputs, "outputs": contents.outputs, "variables": contents.variables}
    note = _loading_note(contents)
    if as_json:
        facts: dict[str, Any] = {
            "format": contents.format,
            "step": opened.step,
            "step_source": opened.step_source,
            "bytes": opened.size,
            "signatures": contents.signatures,
            "note": note,
        }
        for title, ports in ports_by_title.items():
            facts[title] = [{"name": port.name, "shape": port.shape, "dtype": port.dtype} for port in ports]
        print_json(facts)
        return
    for title, text in (
        ("format", contents.format),
        ("step", _describe_step(opened)),
        ("size", size(opened.size)),
        ("signatures", ", ".join(contents.signatures)),
        ("note", note),
    ):
        if text:
            print(f"{title:10}  {printable(text)}")
    for title, ports in ports_by_title.items():
        if ports:
            print()
            rows = ([port.name, port.dtype, str(port.shape).replace("None", "?")] for port in ports)
            print_table([title, "type", "shape"], rows)


def graph(
    checkpoint: CheckpointPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .dot, .svg, .png or .pdf file.")],
    highlight: Annotated[
        list[str] | None, typer.Option(metavar="REGEX", help="Colour the nodes that match; may be repeated.")
    ] = None,
    depth: Annotated[
        int | None, typer.Option(min=1, help="Levels of scopes to open; by default as many as stay readable.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Also draw optimiser, saver and constant nodes.")] = False,
    job: JobName = None,
    trust: Trust = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Draw a checkpoint's graph."""
    from orchestrator.tools.opening import open_checkpoint

    highlights = highlight or []
    for regex in highlights:
        try:
            re.compile(regex)
        except re.error as error:
            raise UsageError(f"--highlight {regex!r} is not a regular expression: {error}") from None
    loading_job, base = _job_for_loading(job, trust, config)
    with open_checkpoint(checkpoint, loading_job, base) as opened:
        from orchestrator.reports import drawing

        nodes = opened.contents.outline()
    if not any(node.inputs for node in nodes):
        say("the checkpoint shows no graph, so its variables are drawn; --job with a `model` gives the layers")
    for regex in highlights:
        if not any(re.search(regex, node.name) for node in nodes):
            say(f"warning: --highlight {regex!r} matches no node")
    drawing.save(drawing.draw(nodes, depth=depth, highlights=highlights, everything=everything), output)
    say(f"wrote {output}")


def _array_statistics(array: Any) -> list[Any]:
    """Returns a cell for each of `_STATISTICS_COLUMNS`. The four measures are taken over the finite values."""
    import numpy as np

    numbers = array.astype(float) if array.dtype.kind in "biuf" else np.empty(0)
    finite = numbers[np.isfinite(numbers)]
    measures = [float(measure(finite)) if finite.size else None for measure in (np.min, np.max, np.mean, np.std)]
    nan_count = int(np.isnan(numbers).sum())
    infinite_count = int(np.isinf(numbers).sum())
    return [str(array.shape), array.dtype.name, *measures, nan_count, infinite_count]


def _print_recorded_nodes(dump: "Dump", debug_op: str) -> None:
    """Prints a row for each node, slot and device that was recorded, with the statistics of its first run."""
    rows = []
    for node, slot, op in dump.watch_keys():
        if op != debug_op:
            continue
        for device in dump.devices(node):
            if runs := dump.get_tensors(node, slot, op, device):
                rows.append([node, slot, len(runs), *_array_statistics(runs[0])])
    print_table(["node", "slot", "runs", *_STATISTICS_COLUMNS], rows)


def tensors(
    evaluation: Annotated[str, typer.Argument(metavar="ID", help="An evaluation's id, or RUN@STEP.")],
    node: Annotated[str | None, typer.Argument(metavar="[NODE]", help="Without it, list what was recorded.")] = None,
    slot: Annotated[int, typer.Option(metavar="N")] = 0,
    debug_op: Annotated[str, typer.Option(metavar="OP")] = "DebugIdentity",
    device: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save as .npy; several runs are stacked.")
    ] = None,
    non_finite: Annotated[
        bool, typer.Option("--non-finite", help="Name the first node or layer whose output is not finite.")
    ] = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Show the tensors that an evaluation recorded."""
    import numpy as np

    from orchestrator.tools.recorded import find_artifact, require_dump

    state = locate_state(config, state_dir)
    trace = find_artifact(state, evaluation, "first_non_finite")
    if non_finite and trace is None:
        raise OrchestratorError(
            f"evaluation {evaluation} has no trace; "
            "one is made when a score is NaN or infinite (see `orchestrator logs`)"
        )
    if trace and (non_finite or node is None):
        print(printable(trace.read_text(encoding="utf-8").strip()))
        if non_finite or not find_artifact(state, evaluation, "dump"):
            return
    dump = require_dump(state, evaluation)
    if node is None:
        _print_recorded_nodes(dump, debug_op)
        return
    node_and_slot = re.fullmatch(r"(.+):(\d+)", node)
    if node_and_slot and not dump.devices(node):
        node = node_and_slot[1]
        slot = int(node_and_slot[2])
    runs = dump.get_tensors(node, slot, debug_op, device)
    print_table(["run", *_STATISTICS_COLUMNS], ([index, *_array_statistics(array)] for index, array in enumerate(runs)))
    if output:
        if len({array.shape for array in runs}) > 1:
            raise OrchestratorError(f"the runs of {node} differ in shape; read them with orchestrator.open_dump")
        stacked = runs[0] if len(runs) == 1 else np.stack(runs)
        content = io.BytesIO()
        np.save(content, stacked, allow_pickle=False)
        write_output(output, content.getvalue(), "npy", state)
        say(f"wrote {output}")
