"""`eval`, `inspect`, `graph` and `tensors`."""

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
    from orchestrator.config.jobs import ModelJob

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
    from orchestrator.tools.oneoff import run_once, scores_of, with_data, worker_pool

    loaded = load_config(config, state_dir)
    name = choose_job(loaded, job)
    loaded = with_data(loaded, name, data) if data else loaded
    with worker_pool(loaded.settings) as pool:
        report = run_once(pool, loaded, name, checkpoint, artifacts=artifacts, has_other_data=bool(data))
    for line in (line for line in report.logs if line.level != "output"):
        say(f"{line.level}: {line.message}")
    try:
        scores = scores_of(report)
    except OrchestratorError as error:
        raise OrchestratorError(f"{shown(checkpoint)}: {error}") from None
    if as_json:
        print_json(scores)
    else:
        print_table(["metric", "value"], scores.items())


def _job_for_loading(name: str | None, trust: bool, config: Path) -> tuple["ModelJob", Path]:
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

    with open_checkpoint(checkpoint, *_job_for_loading(job, trust, config)) as opened:
        contents = opened.contents
    ports = {"inputs": contents.inputs, "outputs": contents.outputs, "variables": contents.variables}
    note = contents.problem or (
        None if contents.has_architecture else "it holds no architecture, so a job needs `model`"
    )
    if as_json:
        facts = {
            "format": contents.format,
            "step": opened.step,
            "step_source": opened.step_source,
            "bytes": opened.size,
        }
        lists = {
            name: [{"name": p.name, "shape": p.shape, "dtype": p.dtype} for p in found] for name, found in ports.items()
        }
        print_json(facts | {"signatures": contents.signatures, "note": note} | lists)
        return
    step = (
        "none"
        if opened.step is None
        else f"{opened.step} ({'from the name' if opened.step_source != 'stored' else 'stored'})"
    )
    for title, text in (
        ("format", contents.format),
        ("step", step),
        ("size", size(opened.size)),
        ("signatures", ", ".join(contents.signatures)),
        ("note", note),
    ):
        if text:
            print(f"{title:10}  {printable(text)}")
    for title, found in ports.items():
        if found:
            print()
            print_table([title, "type", "shape"], ([p.name, p.dtype, str(p.shape).replace("None", "?")] for p in found))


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

    for regex in highlight or ():
        try:
            re.compile(regex)
        except re.error as error:
            raise UsageError(f"--highlight {regex!r} is not a regular expression: {error}") from None
    loading, base = _job_for_loading(job, trust, config)
    with open_checkpoint(checkpoint, loading, base) as opened:
        from orchestrator.reports import drawing

        nodes = opened.contents.outline()
    if not any(node.inputs for node in nodes):
        say("the checkpoint shows no graph, so its variables are drawn; --job with a `model` gives the layers")
    for regex in (regex for regex in highlight or () if not any(re.search(regex, node.name) for node in nodes)):
        say(f"warning: --highlight {regex!r} matches no node")
    drawing.save(drawing.draw(nodes, depth=depth, highlights=highlight or [], everything=everything), output)
    say(f"wrote {output}")


def _statistics(array: Any) -> list[Any]:
    import numpy as np

    numbers = array.astype(float) if array.dtype.kind in "biuf" else np.empty(0)
    finite = numbers[np.isfinite(numbers)]
    measures = [float(measure(finite)) if finite.size else None for measure in (np.min, np.max, np.mean, np.std)]
    return [str(array.shape), array.dtype.name, *measures, int(np.isnan(numbers).sum()), int(np.isinf(numbers).sum())]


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

    from orchestrator.tools.recorded import dump_in, find_artifact

    state, columns = (
        locate_state(config, state_dir),
        ["shape", "type", "min", "max", "mean", "std", "NaN", "infinite"],
    )
    finding = find_artifact(state, evaluation, "first_non_finite")
    if non_finite and finding is None:
        raise OrchestratorError(
            f"evaluation {evaluation} has no trace; "
            "one is made when a score is NaN or infinite (see `orchestrator logs`)"
        )
    if finding and (non_finite or node is None):
        print(printable(finding.read_text(encoding="utf-8").strip()))
        if non_finite or not find_artifact(state, evaluation, "dump"):
            return
    dump = dump_in(state, evaluation)
    if node is None:
        runs = (
            (key, dump.get_tensors(*key, on))
            for key in dump.watch_keys()
            if key[2] == debug_op
            for on in dump.devices(key[0])
        )
        print_table(
            ["node", "slot", "runs", *columns],
            ([*key[:2], len(found), *_statistics(found[0])] for key, found in runs if found),
        )
        return
    if (match := re.fullmatch(r"(.+):(\d+)", node)) and not dump.devices(node):
        node, slot = match[1], int(match[2])
    found = dump.get_tensors(node, slot, debug_op, device)
    print_table(["run", *columns], ([index, *_statistics(array)] for index, array in enumerate(found)))
    if output:
        if len({array.shape for array in found}) > 1:
            raise OrchestratorError(f"the runs of {node} differ in shape; read them with orchestrator.open_dump")
        np.save(content := io.BytesIO(), found[0] if len(found) == 1 else np.stack(found), allow_pickle=False)
        write_output(output, content.getvalue(), "npy", state)
        say(f"wrote {output}")
