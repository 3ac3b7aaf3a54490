"""SSO's loss, return and wall time, by the number of inner steps m and by the samples in a round."""

import curves
import experiment
import numpy as np

import envs
import ppo_continuous as ppo

TASKS = ["Hopper-v4", "Walker2d-v4"]
VARIANTS = {
    "SSO, m 1": "--inner-steps 1",
    "SSO, m 10": "--inner-steps 10",
    "SSO, m 100": "--inner-steps 100",
    "SSO, m 100, 100 samples": "--inner-steps 100 --num-steps 10",
    "Adam, m 100": "--optimizer adam --inner-steps 100",
    "Adam, m 1": "--optimizer adam --inner-steps 1 --learning-rate 1e-2",
    "Adagrad, m 1": "--optimizer adagrad --inner-steps 1 --learning-rate 3e-2",
}
RUNS = {
    (task, label): f"sso_imitation.py --env-id {task} {flags}" for task in TASKS for label, flags in VARIANTS.items()
}
COMMANDS = [*RUNS.values()]


def expert_returns(task: str) -> list[float]:
    """On the same episodes that the learners are evaluated on."""
    expert = ppo.load(experiment.HERE.parent / "experts" / task)
    return [float(np.mean(envs.evaluate(expert.act, task, {}, 10, seed))) for seed in experiment.SEEDS]


def main() -> None:
    results = experiment.measure_commands(COMMANDS)
    experts = experiment.load_or_compute("experts", lambda: {task: expert_returns(task) for task in TASKS})
    figure, all_axes = curves.create_panels(4, columns=2)
    table = [["Task", "Method", "Loss × 1,000", "Return", "Of the expert's", "Seconds"]]
    for task, loss_axes, return_axes in zip(TASKS, all_axes[::2], all_axes[1::2], strict=True):
        table.append([task, "expert", "", curves.format_mean(experts[task]), "", ""])
        for label in VARIANTS:
            runs = results[RUNS[task, label]]
            losses, returns = (
                np.array(experiment.get_column(runs, "losses/imitation")),
                experiment.get_column(runs, "final"),
            )
            seconds = np.median(experiment.get_column(runs, "seconds"))
            loss_axes.semilogy(range(1, 51), np.median(losses, 0), label=label)
            return_axes.errorbar(seconds, np.mean(returns), curves.compute_ci_half_width(np.array(returns)), fmt="o")
            scores = curves.format_mean(1000 * losses[:, -5:].mean(1)), curves.format_mean(returns)
            table.append([task, label, *scores, f"{np.mean(returns) / np.mean(experts[task]):.0%}", f"{seconds:.1f}"])
        loss_axes.set(title=task, xlabel="round", ylabel="loss on fresh states (median)")
        return_axes.axhline(np.mean(experts[task]), color="grey", linestyle="--", linewidth=0.8)
        return_axes.set(title=f"{task}; the line is the expert", xlabel="seconds for 50 rounds", ylabel="last return")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="upper left", bbox_to_anchor=(1, 0.95))
    experiment.publish_figure("imitation", figure, table)


if __name__ == "__main__":
    main()
