"""Draws results: `plot` and `report`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.completion import complete_run
from orchestrator.cli.options import (
    CONFIG,
    ConfigFile,
    JobName,
    StateOverride,
)
from orchestrator.cli.output import say
from orchestrator.config.document import locate_state
from orchestrator.core.errors import UsageError, short_list
from orchestrator.core.files.outputs import write_output
from orchestrator.core.formatting import number, printable
from orchestrator.store.connection.reader import open_database

if TYPE_CHECKING:
    from orchestrator.reports.series import Chart


def _plot_in_terminal(title: str, chart: "Chart") -> None:
    from rich.console import Console
    from rich.text import Text

    from orchestrator.reports.series import edges_of
    from orchestrator.reports.terminal_charts import COLOURS, line_chart, symbol

    console = Console()
    colour = console.is_terminal and not console.no_color
    console.print(Text(printable(title), "bold"))
    height = min(max(console.height - 6, 12), 30)
    series = tuple(map(tuple, chart.lines.values()))
    edges = tuple(map(edges_of, chart.bands.values()))
    drawn = line_chart(series, console.width, height, colour=colour, edges=edges)
    console.print(Text.from_ansi(drawn.rstrip("\n")), no_wrap=True)
    for index, (label, points) in enumerate(chart.lines.items()):
        facts = f"  last {number(points[-1][1])}"
        if non_finite := sum(not math.isfinite(value) for _, value in points):
            facts += f", {non_finite} not finite and not drawn"
        swatch = (symbol(index, colour=colour) * 2, COLOURS[index % len(COLOURS)])
        console.print(Text.assemble(swatch, " ", printable(label), (facts, "dim")))


def plot(
    metric: Annotated[list[str], typer.Argument(metavar="METRIC...")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A .png or .svg file, instead of the terminal."),
    ] = None,
    job: JobName = None,
    run: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Only these runs.", autocompletion=complete_run)
    ] = None,
    dataset: Annotated[str | None, typer.Option(metavar="NAME", help="Only this named set.")] = None,
    settings: Annotated[bool, typer.Option("--settings", help="A mean and a band for each setting.")] = False,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Draw metrics by step across runs, ours and the trainer's own."""
    from orchestrator.reports.series import ABOUT_BANDS, read_chart

    if output and output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"cannot tell the format of {output}; end its name in .png, .svg or .pdf")
    with open_database(locate_state(config, state_dir)) as db:
        chart = read_chart(db, metric, job=job, run=run, dataset=dataset, by_setting=settings)
    if chart.left_out:
        say(f"left out, since it counts epochs whose steps are not certain: {short_list(chart.left_out, 3)}")
    title = ", ".join(metric)
    about_bands = f": {ABOUT_BANDS}" if settings else ""
    if output is None:
        _plot_in_terminal(f"{title} by {chart.unit}{about_bands}", chart)
        return
    from orchestrator.reports.figures import curves_figure

    kind = output.suffix.lower()[1:]
    write_output(output, curves_figure(title + about_bands, chart.lines, kind, chart.unit, chart.bands), kind)
    say(f"wrote {output}")


def report(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default report.html in the state directory."),
    ] = None,
    config: ConfigFile = CONFIG,
    state_dir: StateOverride = None,
) -> None:
    """Write one self-contained HTML file."""
    from orchestrator.reports.page import write_report

    state = locate_state(config, state_dir)
    path = output or state.root / "report.html"
    write_report(state, path)
    print(path)
