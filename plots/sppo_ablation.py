"""sPPO beside PPO on Walker2d-v4 by ε, with and without learning-rate decay and gradient clipping."""

import curves
import experiment
import numpy as np

EPSILONS = [0.2, 0.5]
SCRIPTS = {"PPO": "ppo_continuous.py", "sPPO": "sppo_continuous.py"}
SETTINGS = {"with decay and clipping": "", "without either": " --no-anneal-lr --max-grad-norm 0"}
RUNS = {
    (setting, label, epsilon): f"{script} --total-timesteps 200000 --eval-episodes 1 --clip-coef {epsilon}{flags}"
    for setting, flags in SETTINGS.items()
    for label, script in SCRIPTS.items()
    for epsilon in EPSILONS
}
COMMANDS = [*RUNS.values()]


def main() -> None:
    results = experiment.measure_commands(COMMANDS)
    figure, all_axes = curves.create_panels(2)
    table = [["Setting", "Method", *(f"ε {epsilon}" for epsilon in EPSILONS)]]
    for axes, setting in zip(all_axes, SETTINGS, strict=True):
        for i, label in enumerate(SCRIPTS):
            scores = np.array([experiment.get_column(results[RUNS[setting, label, x]], "score") for x in EPSILONS])
            axes.errorbar(
                np.add(EPSILONS, 0.01 * i),
                scores.mean(1),
                [*map(curves.compute_ci_half_width, scores)],
                fmt="o-",
                label=label,
            )
            table.append([setting, label, *map(curves.format_mean, scores)])
        axes.set(
            title=f"Walker2d-v4, {setting}", xlabel="ε", ylabel="training return at 200,000 steps", xticks=EPSILONS
        )
    all_axes[1].sharey(all_axes[0])
    all_axes[1].autoscale()
    all_axes[0].legend(loc="upper left")
    experiment.publish_figure("sppo_ablation", figure, table)


if __name__ == "__main__":
    main()
