"""Figure 4.4 of the thesis: VG-PPO beside PPO and A2C on the delayed-reward tasks; and SVG(inf) with each model."""

import math

import curves
import experiment
import numpy as np

LINE, LOOKUP = "--env-id DelayedRewardLine-v0", "--env-id DelayedRewardLookup-v0"
EPISODES = "--gamma 1 --no-norm-obs --eval-episodes 1"
SHARED = "--num-envs 4 --num-minibatches 2 --update-epochs 4 --learning-rate 3e-3 --ent-coef 0 --init-log-std -1"
PURE_VG = "--mix constant --vg-lambda 1 --target-kl 0 --model-learning-rate 1e-2"
RETUNED = "--num-envs 10 --update-epochs 8 --learning-rate 3e-3 --critic-learning-rate 1e-2 --init-log-std -1"
VG = f"vg_ppo_thesis.py {EPISODES} {SHARED} {PURE_VG} --num-steps 50 --chunk-length 50 --eval-interval 1"
VG_LINE = f"{VG} {LINE} --total-timesteps 12000 --model stiefel --core-learning-rate 1e-2 --model-steps 40"
VG_LOOKUP = f"{VG} {LOOKUP} --total-timesteps 7000 --model stiefel-residual --max-growth 1 --model-steps 80"
FREE = f"{EPISODES} --num-steps 50 --gae-lambda 1 --ent-coef 0 --total-timesteps 30000"
SVG = f"svg_continuous.py {LINE} {EPISODES} --horizon inf --no-policy-path --num-envs 4 --learning-rate 1e-2"
SVG += " --model-steps 30 --model-learning-rate 1e-2 --total-timesteps 12000 --eval-interval 2"
CORE_RATE = " --core-learning-rate 1e-2"


def list_baselines(task: str) -> dict[str, str]:
    return {
        "PPO, same settings": f"ppo_continuous.py {task} {FREE} {SHARED} --critic-learning-rate 1e-3 --eval-interval 3",
        "PPO, retuned": f"ppo_continuous.py {task} {FREE} {RETUNED} --eval-interval 1",
        "A2C": f"a2c.py {task} {FREE} --num-envs 4 --learning-rate 1e-2 --eval-interval 3",
    }


RUNS = {
    "Line": list_baselines(LINE) | {"VG-PPO, learned reward": VG_LINE},
    "Lookup": list_baselines(LOOKUP)
    | {"VG-PPO, learned reward": VG_LOOKUP, "VG-PPO, true reward": f"{VG_LOOKUP} --true-reward"},
    "Line, SVG(inf)": {
        model: f"{SVG} --model {model}" + CORE_RATE * (model != "mlp") for model in ("stiefel", "mlp", "gru")
    },
}
COMMANDS = [command for lines in RUNS.values() for command in lines.values()]


def get_steps_to_solve(runs: list[experiment.Summary]) -> list[float]:
    """For each seed, the step of the first evaluation that reaches −1."""
    return [next((step for step, value in run["evaluations"] if value >= -1), math.inf) for run in runs]


def format_spread(values: list[float]) -> str:
    """The median, then the range."""
    low, median, high = (
        curves.format_number(x) if x < math.inf else "never"
        for x in (min(values), float(np.median(values)), max(values))
    )
    return median if low == high else f"{median} ({low} to {high})"


def main() -> None:
    results = experiment.measure_commands(COMMANDS)
    figure, all_axes = curves.create_panels(3)
    table = [["Task", "Method", "Steps to −1", "Steps run", "Last return"]]
    for axes, (task, lines) in zip(all_axes, RUNS.items(), strict=True):
        for label, command in lines.items():
            runs = results[command]
            experiment.draw_evaluations(axes, runs, label)
            last = format_spread(experiment.get_column(runs, "final"))
            table.append([task, label, format_spread(get_steps_to_solve(runs)), f"{runs[0]['steps']:,}", last])
        axes.axhline(-1, color="grey", linewidth=0.8, linestyle="--")
        axes.set(
            title=task, xlabel="steps", ylabel="return of the mean action", ylim=(-20 if "SVG" in task else -10, 0)
        )
        axes.legend(loc="lower right")
    experiment.publish_figure("delayed_reward", figure, table)


if __name__ == "__main__":
    main()
