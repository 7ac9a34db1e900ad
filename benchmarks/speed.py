"""`make bench`. Name measurements to run only those, as in `python -m benchmarks.speed cnn mlp`."""

import platform
import sys
import tempfile
from pathlib import Path

from benchmarks import alarms, backlogs, cliffs, evaluating, long_logs, real_size, scaling, sweep, tables, writing
from benchmarks.rig import run_module
from orchestrator.core.processes import usable_cores

MEASUREMENTS = {
    measure.__name__: measure
    for measure in (
        *(real_size.resnet, real_size.mobilenet, real_size.transformer, real_size.photos),
        *(cliffs.architectures, cliffs.many_jobs, cliffs.many_checkpoints),
        *(evaluating.cnn, evaluating.mlp, evaluating.lstm, evaluating.torch_cnn, evaluating.episodes),
        *(writing.t5, writing.gpt2, writing.sizes),
        *(evaluating.recurrent, evaluating.delay, evaluating.starting),
        *(evaluating.beside_training, scaling.idle, scaling.history, scaling.large, scaling.cluster),
        *(sweep.sweep, backlogs.order, backlogs.freshness, tables.tables, alarms.alarms, long_logs.long_log),
    )
}


def main(names: list[str]) -> None:
    if unknown := set(names) - MEASUREMENTS.keys():
        sys.exit(f"there is no measurement {unknown.pop()!r}; choose from {', '.join(MEASUREMENTS)}")
    print(f"{usable_cores()} cores, {platform.machine()}, Python {platform.python_version()}; median (least-most)\n")
    print("| measure | ours | peer | result | target | met |\n" + "| --- " * 6 + "|", flush=True)
    with tempfile.TemporaryDirectory(prefix="orchestrator-bench-") as folder:
        run_module("workloads", folder)
        for name in names or MEASUREMENTS:
            for row in MEASUREMENTS[name](Path(folder)):
                verdict = "" if row.met is None else "yes" if row.met else "no"
                print(f"| {' | '.join(row[:-1])} | {verdict} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
