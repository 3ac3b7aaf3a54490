"""Figure 4.6 of the thesis: the linear hybrid beside PPO, A2C and SVG(64) on Walker2d-v4."""

import curves
import experiment

TASK = "--env-id Walker2d-v4"
HYBRID_SETTINGS = "--update-epochs 8 --num-minibatches 8 --learning-rate 1e-3 --critic-learning-rate 1e-3"
HYBRID_SETTINGS += " --init-log-std -0.5"
RUNS = {
    "PPO": f"ppo_continuous.py {TASK} {HYBRID_SETTINGS}",
    "VG-PPO, linear hybrid": f"vg_ppo_thesis.py {TASK}",
    "A2C": f"a2c.py {TASK}",
    "SVG(64), mlp model": f"svg_continuous.py {TASK} --horizon 64 --model mlp --model-steps 8 --total-timesteps 2e5",
}
COMMANDS = [*RUNS.values()]


def main() -> None:
    results = experiment.measure_commands(COMMANDS)
    figure, (axes,) = curves.create_panels(1)
    table = [["Method", "Steps", "Training return"]]
    for label, command in RUNS.items():
        runs = results[command]
        experiment.draw_runs(axes, runs, label, quartiles=True)
        table.append([label, f"{runs[0]['steps']:,}", curves.format_mean(experiment.get_column(runs, "score"))])
    axes.set(title="Walker2d-v4", xlabel="steps", ylabel="training return")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.set_figwidth(6.5)
    experiment.publish_figure("walker_hybrid", figure, table)


if __name__ == "__main__":
    main()
