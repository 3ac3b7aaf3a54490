"""A2C and REINFORCE on discrete tasks, and SVG beside A2C on Reacher-v5."""

import curves
import experiment

REACHER = "--env-id Reacher-v5 --total-timesteps 5e4 --init-log-std -0.5"  # one σ for all: noise is most of the cost
SVG_MODEL = "--model-steps 2 --model-learning-rate 4e-3 --core-learning-rate 2e-4 --critic-steps 2"
RUNS = {
    "CartPole-v1": {
        "A2C": "a2c.py --env-id CartPole-v1 --total-timesteps 3e5",
        "REINFORCE": "a2c.py --env-id CartPole-v1 --total-timesteps 3e5 --reinforce",
    },
    "DecisionMaze-v0": {"A2C": "a2c.py --env-id DecisionMaze-v0 --total-timesteps 3e5"},
    "Reacher-v5": {
        "A2C": f"a2c.py {REACHER}",
        "A2C, retuned": f"a2c.py {REACHER} --num-steps 5 --num-envs 8 --learning-rate 3e-3 --gamma 0.9 --ent-coef 0",
        "SVG(5)": f"svg_continuous.py {REACHER}",
        "SVG(5), retuned": f"svg_continuous.py {REACHER} --num-envs 16 --learning-rate 1e-2 --gamma 0.9 {SVG_MODEL}",
    },
}
COMMANDS = [command for lines in RUNS.values() for command in lines.values()]


def main() -> None:
    results = experiment.measure_commands(COMMANDS)
    figure, all_axes = curves.create_panels(3, height=2.8)
    table = [["Task", "Method", "Steps", "Training return", "Most likely action"]]
    for axes, (task, lines) in zip(all_axes, RUNS.items(), strict=True):
        for label, command in lines.items():
            runs = results[command]
            experiment.draw_runs(axes, runs, label)
            scores = (curves.format_mean(experiment.get_column(runs, name)) for name in ("score", "final"))
            table.append([task, label, f"{runs[0]['steps']:,}", *scores])
        axes.set(title=task, xlabel="steps", ylabel="training return")
        axes.ticklabel_format(axis="x", scilimits=(0, 0))
        axes.legend(loc="lower right", frameon=True, fontsize=7, ncols=2)
    experiment.publish_figure("baselines", figure, table)


if __name__ == "__main__":
    main()
