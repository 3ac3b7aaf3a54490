"""VG-PPO, PPO and sPPO at their defaults on MuJoCo tasks, against steps and against wall time."""

import curves
import experiment
import numpy as np
import walker_hybrid

SCRIPTS = {"VG-PPO": "vg_ppo_continuous.py", "PPO": "ppo_continuous.py", "sPPO": "sppo_continuous.py"}
TASKS = ["Walker2d-v4", "Hopper-v4", "HalfCheetah-v4", "Ant-v4", "Humanoid-v4"]
RUNS = {
    (task, label): f"{script} --env-id {task}"
    for task in TASKS
    for label, script in SCRIPTS.items()
    if label == "VG-PPO" or task in TASKS[:3]  # the others were tuned on those three
}
RUNS[TASKS[0], "PPO, 64 gradient steps"] = walker_hybrid.RUNS["PPO"]
LABELS = [*dict.fromkeys(label for _, label in RUNS)]


def main() -> None:
    results = experiment.measure_commands(RUNS.values())
    figure, all_axes = curves.create_panels(len(TASKS) + 1, columns=3, height=2.7)
    table = [["Task", "Method", "Steps", "Mean action", "Training return", "Seeds", "Seconds"]]
    for (task, label), command in sorted(RUNS.items(), key=lambda item: TASKS.index(item[0][0])):
        runs, axes = results[command], all_axes[TASKS.index(task)]
        experiment.draw_runs(axes, runs, label, color=f"C{LABELS.index(label)}")
        axes.set(title=task, xlabel="steps", ylabel="training return")
        axes.ticklabel_format(axis="x", scilimits=(0, 0))
        scores = (curves.format_mean(experiment.get_column(runs, name)) for name in ("final", "score"))
        seconds = np.median(experiment.get_column(runs, "seconds"))
        seeds = f"{runs[0]['seed']} to {runs[-1]['seed']}"
        table.append([task, label, f"{runs[0]['steps']:,}", *scores, seeds, f"{seconds:.0f}"])
    for label in "VG-PPO", "PPO":
        experiment.draw_runs(all_axes[-1], results[RUNS[TASKS[0], label]], label, seconds=True)
    all_axes[-1].set(title=f"{TASKS[0]}, by wall time", xlabel="seconds on one core", ylabel="training return")
    all_axes[0].legend()
    experiment.publish_figure("locomotion", figure, table)


if __name__ == "__main__":
    main()
