"""ppo.py at its defaults, and a2c.py with the same budget, on two discrete tasks."""

import curves
import experiment

TASKS = ["CartPole-v1", "Acrobot-v1"]
SCRIPTS = {"PPO": "ppo.py", "A2C": "a2c.py --total-timesteps 2e5"}
RUNS = {(task, label): f"{script} --env-id {task}" for task in TASKS for label, script in SCRIPTS.items()}


def main() -> None:
    results = experiment.measure_commands(RUNS.values())
    figure, all_axes = curves.create_panels(len(TASKS), height=2.8)
    table = [["Task", "Method", "Most likely action", "Training return"]]
    for (task, label), command in RUNS.items():
        runs, axes = results[command], all_axes[TASKS.index(task)]
        experiment.draw_runs(axes, runs, label)
        axes.set(title=task, xlabel="steps", ylabel="training return")
        axes.ticklabel_format(axis="x", scilimits=(0, 0))
        table.append([task, label, *(curves.format_mean(experiment.get_column(runs, x)) for x in ("final", "score"))])
    all_axes[0].legend()
    experiment.publish_figure("discrete", figure, table)


if __name__ == "__main__":
    main()
