"""What the figure scripts share: running a list of commands over seeds, and keeping a summary of each run.

The summaries are in data/runs.jsonl, one line for each command and seed. A figure script trains only what is missing
there, so as committed it just draws. With --rerun it trains everything again.
"""

import argparse
import itertools
import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import curves
import filelock
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # for this file and for the figure scripts, which import it first

import envs  # noqa: E402
import sweep  # noqa: E402

DATA = HERE / "data" / "runs.jsonl"
SEEDS = (1, 2, 3, 4, 5)  # tuning used 101 and up
CURVES = (curves.RETURN, "losses/imitation", "vg/weight", "charts/seconds")
FINAL_RETURN = "eval/episodic_return"
Summary = dict[str, Any]


def parse_rerun_flag() -> bool:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--rerun", action="store_true", help="measure again, in place of using plots/data")
    return parser.parse_args().rerun


def get_cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    return re.findall(r"model name\s*: (.*)|\Z", info.read_text())[0] if info.exists() else platform.machine()


def round_value(value: float) -> float | None:
    return float(f"{value:.5g}") if np.isfinite(value) else None


def summarize_run(command: str, directory: Path) -> Summary:
    run = curves.read_run(directory)
    last = run.rows[-1]
    edges = np.linspace(0, last["global_step"], min(50, len(run.rows)) + 1) * (1 + 1e-9)
    summary = {"command": command, "seed": run.seed, "hardware": get_cpu_name(), "source": run.settings["source"]}
    summary |= {"steps": last["global_step"], "seconds": last["charts/seconds"]}
    summary |= {
        "score": round_value(curves.compute_score(run, curves.RETURN)),
        "final": (run.final or {})[FINAL_RETURN],
    }
    for name in filter(last.__contains__, CURVES):
        summary[name] = [round_value(x) for x in curves.compute_bin_means(run, name, edges)]
    evaluated = [row for row in run.rows if "charts/eval_return" in row]
    return summary | {
        "evaluations": [[row["global_step"], round_value(row["charts/eval_return"])] for row in evaluated]
    }


def update_summaries(
    new: Iterable[Summary] = (), replaced_commands: Sequence[str] = ()
) -> dict[tuple[str, int], Summary]:
    """All the summaries, by command and seed, after adding `new`."""
    with filelock.FileLock(DATA.parent / ".lock"):
        old = [json.loads(line) for line in DATA.read_text().splitlines()]
        old = [row for row in old if row["command"] not in replaced_commands]
        summaries = {(row["command"], row["seed"]): row for row in [*old, *new]}
        if new:
            lines = (json.dumps(summaries[key], separators=(",", ":")) + "\n" for key in sorted(summaries))
            DATA.with_suffix(".partial").write_text("".join(lines))
            os.replace(DATA.with_suffix(".partial"), DATA)
    return summaries


def create_job(command: str, seed: int, output_directory: Path = HERE.parent / "runs" / "figures") -> sweep.Job:
    """In a command, {seed} stands for the seed."""
    script, *flags = shlex.split(command.replace("{seed}", str(seed)))
    return sweep.Job.create(script, [*flags, "--seed", str(seed)], output_directory, f"seed={seed}")


def measure_commands(commands: Iterable[str], seeds: Sequence[int] = SEEDS) -> dict[str, list[Summary]]:
    """command -> one summary for each seed. A command is a script and its flags.

    A command that has as many stored seeds keeps those, whichever they are. --rerun replaces them.
    """
    summaries, keys = {} if parse_rerun_flag() else update_summaries(), {}
    for command in commands:
        stored_keys = [key for key in summaries if key[0] == command]
        keys[command] = stored_keys if len(stored_keys) >= len(SEEDS) else [(command, seed) for seed in seeds]
    if jobs := {key: create_job(*key) for key in itertools.chain(*keys.values()) if key not in summaries}:
        sweep.run_locally([*jobs.values()], envs.CORE_COUNT)
        new = [summarize_run(command, job.run_directory) for (command, _), job in jobs.items() if job.is_finished()]
        summaries = update_summaries(new, replaced_commands=[*keys] if parse_rerun_flag() else [])
        sweep.check_finished([*jobs.values()])
    return {command: [summaries[key] for key in keys[command]] for command in keys}


def load_or_compute(name: str, compute: Any) -> Any:
    """`compute()`, kept as data/<name>.json, for measurements that are not training runs."""
    path = DATA.with_name(f"{name}.json")
    if parse_rerun_flag() or not path.exists():
        path.write_text(json.dumps(compute(), separators=(",", ":"), default=lambda array: array.tolist()) + "\n")
    return json.loads(path.read_text())


def get_column(runs: Sequence[Summary], name: str) -> list[Any]:
    return [run[name] for run in runs]


def draw_quartiles(axes: Axes, x: curves.Array, values: curves.Array, label: str, **style: Any) -> None:
    """The median of `values` [seeds, points], with the middle half shaded, as in the thesis."""
    low, median, high = np.percentile(values, [25, 50, 75], axis=0)
    (line,) = axes.plot(x, median, label=label, **style)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def draw_runs(
    axes: Axes, runs: Sequence[Summary], label: str, quartiles: bool = False, seconds: bool = False, **style: Any
) -> None:
    """Training returns against steps, or against the seeds' median seconds."""
    values = np.array([curves.interpolate_gaps(np.array(run[curves.RETURN], float)) for run in runs])
    x = np.linspace(0, runs[0]["steps"], values.shape[1] + 1)[1:]
    if seconds:
        x = x * np.median(get_column(runs, "seconds")) / runs[0]["steps"]
        x = np.median(get_column(runs, "charts/seconds"), 0) if "charts/seconds" in runs[0] else x
    (draw_quartiles if quartiles else curves.draw_seeds)(axes, x, values, label, **style)


def draw_evaluations(axes: Axes, runs: Sequence[Summary], label: str, **style: Any) -> None:
    steps, returns = np.array(get_column(runs, "evaluations")).T
    draw_quartiles(axes, steps[:, 0], returns.T, label, **style)


def publish_figure(name: str, figure: Figure, *tables: Sequence[Sequence[object]]) -> None:
    """Save plots/<name>.png, and print the tables that the docs quote."""
    figure.savefig(HERE / f"{name}.png", bbox_inches="tight")
    print(*map(curves.format_markdown, tables), sep="\n\n")
