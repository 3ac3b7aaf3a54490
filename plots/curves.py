"""Learning curves and a table of scores, from run directories.

    python plots/curves.py runs/sweep --out curves.pdf

There is one panel for each task, and one line for each set of runs that differ only in their seed. A run's score is
the mean of the metric over the last tenth of its steps. Bands and intervals are 95%, over seeds.
"""

import argparse
import csv
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

sys.path.append(str(Path(__file__).resolve().parent.parent))
import envs

Array = np.ndarray
RETURN = "charts/episodic_return"
NOT_SETTINGS = {"env_id", "env_kwargs", "seed", *envs.FREE_FLAGS}
MIN_BOOTSTRAP_SEEDS = 5  # with fewer, the bootstrap cannot give a 95% interval
MAX_PANELS = 36
CSV_HEADER = ["task", "label", "seeds", "unfinished", "mean", "mean_ci_half_width", "iqm", "iqm_low", "iqm_high"]
STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
STYLE |= {"legend.frameon": False, "axes.grid": True, "grid.alpha": 0.25, "pdf.fonttype": 42, "savefig.dpi": 130}


class Run(NamedTuple):
    task: str
    script: str
    settings: dict[str, Any]
    seed: int
    rows: list[dict[str, Any]]  # one for each iteration
    final: dict[str, Any] | None  # the row of the final evaluation, which only a finished run has
    directory: Path


Tasks = dict[str, dict[str, list[Run]]]  # task -> label -> one run for each seed


def read_run(directory: Path, names: Sequence[str] | None = None) -> Run:
    """`names` are the metrics to keep."""
    config, rows = envs.read_config(directory), envs.read_metrics(directory)
    envs.check_row_count(directory, rows, config.get("completed_rows", 0))
    with envs.wrap_errors(f"cannot read the run in {directory}"):
        args, last_row = config["args"], rows.pop() if "completed_rows" in config else None
        final = last_row and {"charts/seconds": rows[-1]["charts/seconds"]} | last_row
        task = " ".join([args["env_id"], *(f"{name}={value}" for name, value in sorted(args["env_kwargs"].items()))])
        settings = {name: value for name, value in args.items() if name not in NOT_SETTINGS}
        settings["source"] = config["source_hash"]
        settings |= {name: version.split("+")[0] for name, version in config["versions"].items()}
        if names:
            rows = [{name: row[name] for name in names if name in row} for row in rows]
            if final and names[-1] in final and not any(names[-1] in row for row in rows):
                rows = [final]  # a metric of the final evaluation
        return Run(task, config["script"], settings, args["seed"], rows, final, directory)


def compute_bin_means(run: Run, metric: str, edges: Array, x: str = "global_step") -> Array:
    """The metric's mean between each two edges, or NaN where there is none. Returns count by their episodes."""
    rows = [row for row in run.rows if row.get(metric) is not None]
    weights = np.array([row.get("charts/episodes", 1) if metric == RETURN else 1 for row in rows], float)
    bins = np.searchsorted(edges, [row[x] for row in rows]).astype(int)
    totals = np.bincount(bins, weights * [row[metric] for row in rows], len(edges) + 1)[1:-1]
    counts = np.bincount(bins, weights, len(edges) + 1)[1:-1]
    return totals / np.where(counts > 0, counts, np.nan)


def compute_score(run: Run, metric: str) -> float:
    """The mean over the last tenth of the run, or the latest value if that tenth has none."""
    if not (rows := [row for row in run.rows if row.get(metric) is not None]):
        return math.nan
    end = run.rows[-1]["global_step"]
    return float(np.nan_to_num(compute_bin_means(run, metric, np.array([0.9 * end, end]))[0], nan=rows[-1][metric]))


def compute_iqm(scores: Array) -> Array:
    """The interquartile mean over the last axis: the mean without the lowest and the highest quarter."""
    size = scores.shape[-1]
    return np.sort(scores)[..., size // 4 : size - size // 4].mean(-1)


def compute_t_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t. With t = √ν tan θ, the density of θ is proportional to cos θ to the ν − 1."""
    angles = np.linspace(0, np.pi / 2, 4001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95, mass / mass[-1], angles[1:]))


def compute_ci_half_width(scores: Array) -> float:
    """Half the width of the mean's 95% interval. One seed has none."""
    size = len(scores)
    return compute_t_quantile(size - 1) * scores.std(ddof=1) / math.sqrt(size) if size > 1 else math.nan


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def format_mean(scores: Sequence[float]) -> str:
    values = np.array(scores)
    return format_number(values.mean()) + (
        f" ± {format_number(compute_ci_half_width(values))}" if len(values) > 1 else ""
    )


def compute_iqm_interval(scores: Array) -> Array:
    """A percentile bootstrap interval."""
    if len(scores) < MIN_BOOTSTRAP_SEEDS:
        return np.full(2, np.nan)
    return np.percentile(compute_iqm(np.random.default_rng(0).choice(scores, (2000, len(scores)))), [2.5, 97.5])


def format_markdown(rows: Sequence[Sequence[object]]) -> str:
    header, *body = (
        "| " + " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in row) + " |" for row in rows
    )
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def draw_seeds(axes: Axes, x: Array, curves: Array, label: str, **style: Any) -> None:
    """The mean of `curves` [seeds, points] with its band. It is dotted where some seeds have no value."""
    columns = [column[~np.isnan(column)] for column in curves.T]
    mean = np.array([column.mean() if len(column) else np.nan for column in columns])
    half_widths = np.array([compute_ci_half_width(column) for column in columns])
    complete_mean = np.where(np.isnan(curves).any(0), np.nan, mean)
    (line,) = axes.plot(
        x, complete_mean, label=label, marker="o" if np.isfinite(complete_mean).sum() == 1 else "", **style
    )
    axes.plot(
        x,
        np.where(np.isnan(complete_mean) | np.isnan(np.roll(complete_mean, -1)), mean, np.nan),
        ":",
        color=line.get_color(),
    )
    if len(curves) > 1:
        axes.fill_between(x, mean - half_widths, mean + half_widths, color=line.get_color(), alpha=0.15, linewidth=0)


def interpolate_gaps(curve: Array) -> Array:
    """Fill the gaps between values, where no episode happened to end."""
    known = np.isfinite(curve).nonzero()[0]
    return np.interp(np.arange(len(curve)), known, curve[known], np.nan, np.nan) if len(known) else curve


def group_runs(runs: Sequence[Run]) -> Tasks:
    """A label is the script, and the settings in which its runs differ."""
    values, names = defaultdict(set), {name for run in runs for name in run.settings}
    for run in runs:
        for name in names:  # an older run of a script may lack a flag
            values[run.task, run.script, name].add(repr(run.settings.get(name, ...)))
    tasks: dict[str, dict[str, dict[int, Run]]] = defaultdict(lambda: defaultdict(dict))
    for run in sorted(runs, key=lambda run: (run.final is not None, len(run.rows))):  # a seed's longest run is kept
        differences = [f"{name}={x}" for name, x in run.settings.items() if len(values[run.task, run.script, name]) > 1]
        tasks[run.task][" ".join([run.script, *differences])][run.seed] = run
    return {task: {label: [*tasks[task][label].values()] for label in sorted(tasks[task])} for task in sorted(tasks)}


def create_panels(count: int, columns: int = 3, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    matplotlib.rcParams.update(STYLE)
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((4.2 * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


@matplotlib.rc_context({"text.parse_math": False})  # a $ in a task or a flag is text
def draw_curves(tasks: Tasks, metric: str, x: str) -> Figure:
    labels = sorted({label for lines in tasks.values() for label in lines})
    figure, all_axes = create_panels(len(tasks))
    handles = {}
    for axes, (task, lines) in zip(all_axes, tasks.items(), strict=True):
        for label, runs in lines.items():
            edges = np.linspace(
                0, max(run.rows[-1][x] for run in runs), min(50, max(len(run.rows) for run in runs)) + 1
            )
            curves = np.array([interpolate_gaps(compute_bin_means(run, metric, edges * (1 + 1e-9), x)) for run in runs])
            i = labels.index(label)
            draw_seeds(axes, edges[1:], curves, label, color=f"C{i}", linestyle=["-", "--", "-."][i // 10 % 3])
            handles[label] = axes.lines[-2]
        axes.set(title=task, xlabel="steps" if x == "global_step" else "seconds", ylabel=metric.split("/")[-1])
    legend = figure.legend([handles[x] for x in labels], [""] * len(labels), loc="upper left", bbox_to_anchor=(0.02, 0))
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # given to `legend`, a label that starts with _ could be hidden
    return figure


def rename_lines(tasks: Tasks, labels: Sequence[str], paths: Sequence[Path]) -> Tasks:
    """Name the lines by their paths if each path holds one line, and otherwise in alphabetical order."""
    old_labels = sorted({label for lines in tasks.values() for label in lines})
    if len(labels) == len(paths) == len(set(labels)):
        by_path: Tasks = {task: {} for task in tasks}
        for task, lines in tasks.items():
            for runs in lines.values():
                for label, path in zip(labels, paths, strict=True):
                    if all(run.directory.is_relative_to(path) for run in runs):
                        by_path[task][label] = runs
        if all(len({id(runs) for runs in by_path[task].values()}) == len(tasks[task]) for task in tasks):
            return by_path
    if not len(labels) == len(set(labels)) == len(old_labels):
        raise envs.RunError(f"--label needs {len(old_labels)} different names, for the lines {'; '.join(old_labels)}")
    new_labels = dict(zip(old_labels, labels, strict=True))
    return {task: {new_labels[label]: runs for label, runs in lines.items()} for task, lines in tasks.items()}


def compute_table(tasks: Tasks, metric: str) -> list[list[Any]]:
    """The columns of `CSV_HEADER`. Only finished runs are scored, since the others stopped at other steps."""
    rows = []
    for task, lines in tasks.items():
        for label, runs in lines.items():
            scores, statistics = np.array([compute_score(run, metric) for run in runs if run.final]), [math.nan] * 5
            if len(scores):
                statistics[:2] = scores.mean(), compute_ci_half_width(scores)
                statistics[2:] = float(compute_iqm(scores)), *compute_iqm_interval(scores)
            rows.append([task, label, len(scores), len(runs) - len(scores), *map(float, statistics)])
    return rows


def format_table(table: list[list[Any]]) -> str:
    rows = [["Task", "Runs", "Seeds", "Mean ± 95%", "IQM [95%]"]]
    for task, label, seed_count, unfinished_count, mean, half_width, center, low, high in table:
        seeds = f"{seed_count}" + f" (+{unfinished_count} unfinished)" * bool(unfinished_count)
        mean_cell = format_number(mean) + f" ± {format_number(half_width)}" * (seed_count > 1)
        iqm_cell = format_number(center) + f" [{format_number(low)}, {format_number(high)}]" * (
            seed_count >= MIN_BOOTSTRAP_SEEDS
        )
        rows.append([task, label, seeds, *([mean_cell, iqm_cell] if seed_count else ["", ""])])
    return format_markdown(rows)


def write_csv(path: Path, table: list[list[Any]]) -> None:
    """Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(CSV_HEADER)
        for task, label, *numbers in table:
            texts = ["'" * text.lstrip().startswith(("=", "+", "-", "@")) + text for text in (task, label)]
            writer.writerow([*texts, *("" if math.isnan(x) else x for x in numbers)])


def read_tasks(paths: Sequence[Path], metric: str, x: str) -> Tasks:
    directories = set()
    for path in paths:
        if not path.exists():
            raise envs.RunError(f"{path} does not exist")
        directories |= {file.parent for file in path.rglob("metrics.jsonl")}
        directories |= {file.parent for file in path.rglob("config.json") if b'"run_id"' in file.read_bytes()}
    runs = [read_run(directory, ["global_step", "charts/episodes", x, metric]) for directory in sorted(directories)]
    tasks = group_runs([run for run in runs if any(row.get(metric) is not None for row in run.rows)])
    if not tasks:
        raise envs.RunError(f"none of the {len(runs)} runs in {', '.join(map(str, paths))} has logged {metric}")
    if len(tasks) > MAX_PANELS:
        raise envs.RunError(f"{len(tasks)} tasks are over the limit of {MAX_PANELS}")
    if omitted_count := len(runs) - sum(len(seeds) for lines in tasks.values() for seeds in lines.values()):
        print(f"left out {omitted_count} runs that repeat another's seed or have no {metric}", file=sys.stderr)
    return tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path, help="run directories, or directories that hold them")
    parser.add_argument("--out", type=Path, default="curves.png", help=".png, .pdf or .svg; by default curves.png")
    parser.add_argument("--csv", type=Path, help="also write the table to this file")
    parser.add_argument("--label", nargs="+", action="extend", help="a name for each path, or else for each line")
    parser.add_argument("--metric", default=RETURN, help=f"by default {RETURN}")
    parser.add_argument("--x", choices=["steps", "seconds"], default="steps", help="the horizontal axis")
    args = parser.parse_args()
    paths, figure_path = [path.expanduser().resolve() for path in args.paths], args.out.expanduser()
    x = "global_step" if args.x == "steps" else "charts/seconds"
    try:
        if figure_path.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise envs.RunError(f"--out {args.out} must end in .png, .pdf or .svg")
        tasks = read_tasks(paths, args.metric, x)
        tasks = rename_lines(tasks, args.label, paths) if args.label else tasks
        figure_path.parent.mkdir(parents=True, exist_ok=True)
        draw_curves(tasks, args.metric, x).savefig(figure_path, bbox_inches="tight")
        print(format_table(table := compute_table(tasks, args.metric)))
        if args.csv:
            write_csv(args.csv.expanduser(), table)
    except (envs.RunError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"figure: {args.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
