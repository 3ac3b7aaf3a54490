"""Steps needed to reach a return of −1 on DelayedRewardLine-v0, against the delay, for each model and for PPO."""

import curves
import delayed_reward
import experiment
import numpy as np

CORE_RATES = {5: "1e-2", 25: "1e-2", 100: "3e-3"}  # the core widens with the delay, and so does its noise
LABELS = ["PPO, retuned", "stiefel", "stiefel-residual", "mlp"]


def build_command(label: str, delay: int) -> str:
    """25 actions are paid for at every delay. PPO gets 400 episodes, and VG-PPO 100."""
    length = 25 + delay
    task = f"{delayed_reward.LINE} --env-kwargs length={length} {delayed_reward.EPISODES}"
    task += f" --num-steps {length} --eval-interval 1"
    if label == "PPO, retuned":
        method = f"{delayed_reward.RETUNED} --gae-lambda 1 --ent-coef 0"
        return f"ppo_continuous.py {task} {method} --total-timesteps {400 * length}"
    model = f"--model {label} --model-steps 40 --true-reward" + " --max-growth 1" * (label == "stiefel-residual")
    model += f" --core-learning-rate {CORE_RATES[delay]}" * (label != "mlp")
    method = f"{delayed_reward.SHARED} {delayed_reward.PURE_VG} --chunk-length {length}"
    return f"vg_ppo_thesis.py {task} {method} {model} --total-timesteps {100 * length}"


COMMANDS = [build_command(label, delay) for label in LABELS for delay in CORE_RATES]


def main() -> None:
    results = experiment.measure_commands(COMMANDS)
    figure, (axes,) = curves.create_panels(1)
    table, never = [["Method", *(f"Delay {delay}" for delay in CORE_RATES)]], 100_000
    for i, label in enumerate(LABELS):
        steps = [delayed_reward.get_steps_to_solve(results[build_command(label, delay)]) for delay in CORE_RATES]
        table.append([label, *map(delayed_reward.format_spread, steps)])
        delays, capped = np.array([*CORE_RATES]) * 1.06 ** (i - 1.5), np.minimum(steps, never)
        axes.plot(delays, np.median(capped, 1), "o-", label=label, color=f"C{i}")
        axes.plot(delays, capped, ".", color=f"C{i}", alpha=0.4)
    axes.set(xscale="log", yscale="log", xlabel="delay", ylabel="steps to reach −1", title="DelayedRewardLine-v0")
    axes.minorticks_off()
    axes.set_xticks([*CORE_RATES], map(str, CORE_RATES))
    axes.set_yticks([1000, 3000, 10_000, 30_000, never], ["1,000", "3,000", "10,000", "30,000", "not reached"])
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.set_figwidth(6)
    experiment.publish_figure("delay_scaling", figure, table)


if __name__ == "__main__":
    main()
