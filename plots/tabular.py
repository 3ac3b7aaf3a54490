"""The talk's tabular experiments: four methods on two MDPs, and the effects of m, of η and of a constraint."""

import decimal
import itertools
from typing import Any

import curves
import experiment
import numpy as np

import fma_pg_tabular as fma

METHODS = {"sMDPO": "smdpo", "MDPO": "mdpo", "TRPO": "trpo", "PPO": "ppo"}
INNER_STEPS, ETAS, DELTAS = (
    [1, 10, 100],
    [2.0**power for power in range(-9, 4, 2)],
    [2.0**power for power in range(-19, 0, 3)],
)
AUTHORS: list[tuple[str, dict[str, Any], float]] = [
    ("sMDPO, closed form, η 2⁻⁴", {"inner_loop": "closed-form", "eta": 2**-4}, 0.53136),
    ("MDPO, closed form, η 2⁻³", {"algorithm": "mdpo", "inner_loop": "closed-form", "eta": 2**-3}, 0.53144),
    ("sMDPO, m 100, η 2⁻⁵, α 0.25", {}, 0.52716),
    ("MDPO, m 100, η 2⁻⁵, α 1", {"algorithm": "mdpo", "step_size": 1}, 0.52995),
    ("PPO, m 100, ε 0.1, α 8", {"algorithm": "ppo"}, 0.43044),
    ("TRPO, m 10, δ 2⁻¹³", {"algorithm": "trpo"}, 0.53144),
]


def compute_curve(env_id: str = "CliffWorld", **flags: Any) -> list[float]:
    """J at every 20th of 2,000 iterations."""
    steps = fma.iterate_policies(fma.make_mdp(env_id, {}), fma.Args(scale_defaults=False, **flags))
    return [round(value, 6) for value, _ in itertools.islice(steps, 0, 2001, 20)]


def first_mdpo_logits(digits: int, alpha: str = "1") -> np.ndarray:
    """MDPO's first iteration on CliffWorld (m 100, η 2⁻⁵), worked out afresh in decimal arithmetic."""
    transitions, rewards, start = (table.astype(int).astype(object) for table in fma.build_cliff_world())
    with decimal.localcontext(prec=digits):
        gamma, one = decimal.Decimal("0.9"), decimal.Decimal(1)
        chain, values, d = gamma * transitions.sum(1) / 4, 0 * start, start
        for _ in range(25 * digits):  # γ²⁵ < 0.1, so 25 sweeps gain a digit
            values, d = one * rewards.sum(1) / 4 + chain @ values, (1 - gamma) * start + d @ chain
        q, logits = rewards + gamma * transitions @ values, 0 * one * rewards
        for _ in range(100):
            policy = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
            pull = q - 32 * logits  # the slope of the surrogate in π, up to a constant for each state
            logits += decimal.Decimal(alpha) * d[:, None] * policy * (pull - (policy * pull).sum(1, keepdims=True))
    return logits.astype(float)


def exact_mdpo_return(digits: int) -> float:
    """J after 2,000 iterations at α = 1. Only the first is chaotic, so float64 does for the rest."""
    mdp, args, logits = fma.build_cliff_world(), fma.Args(algorithm="mdpo", step_size=1), first_mdpo_logits(digits)
    for _ in range(2000):
        exact_return, advantages, d = fma.evaluate_policy(mdp, np.exp(fma.compute_log_softmax(logits)), args.gamma)
        logits = fma.update_policy(logits, None, advantages, d, args, args.get_sizes())
    return exact_return


def measure_returns() -> dict[str, Any]:
    def last(name: str, values: list[Any], labels: list[str], **flags: Any) -> dict[str, list[float]]:
        return {
            label: [compute_curve(algorithm=METHODS[label], **flags, **{name: x})[-1] for x in values]
            for label in labels
        }

    three = ["sMDPO", "MDPO", "TRPO"]
    return {
        **{
            task: {label: compute_curve(task, algorithm=name) for label, name in METHODS.items()}
            for task in ("CliffWorld", "DeepSeaTreasure")
        },
        "m": last("inner_steps", INNER_STEPS, [*METHODS]),
        "eta": last("eta", ETAS, three, inner_loop="armijo"),
        "closed": last("eta", ETAS, three[:2], inner_loop="closed-form"),
        "delta": last("delta", DELTAS, three, inner_loop="constrained"),
        "authors": [compute_curve(**flags)[-1] for _, flags, _ in AUTHORS],
        "nudged": [compute_curve(algorithm="mdpo", step_size=1 + k * 2**-50)[-1] for k in range(1, 11)],
        "exact": {digits: exact_mdpo_return(digits) for digits in (60, 120)},
    }


def main() -> None:
    data = experiment.load_or_compute("tabular", measure_returns)
    figure, all_axes = curves.create_panels(6, height=2.8)
    iterations = range(0, 2001, 20)
    plan: list[tuple[str, str, Any, str]] = [
        ("CliffWorld", "CliffWorld", iterations, "iteration"),
        ("DeepSeaTreasure", "DeepSeaTreasure", iterations, "iteration"),
        ("m", "CliffWorld: inner steps", INNER_STEPS, "m"),
        ("closed", "CliffWorld: closed form", ETAS, "η"),
        ("eta", "CliffWorld: regularised, 10 Armijo steps", ETAS, "η"),
        ("delta", "CliffWorld: constrained, 10 steps", DELTAS, "δ"),
    ]
    for axes, (name, title, x, xlabel) in zip(all_axes, plan, strict=True):
        for (label, values), style in zip(data[name].items(), ["-", "--", "-.", ":"], strict=False):
            axes.plot(
                x, np.maximum(values, -0.05), style, marker="" if x is iterations else "o", markersize=3, label=label
            )
        axes.axhline(0.72358 if name == "DeepSeaTreasure" else 0.531441, color="grey", linewidth=0.8, zorder=0)
        scale, ylabel = ("linear", "J") if x is iterations else ("log", "J after 2,000 iterations")
        axes.set(title=title, xlabel=xlabel, ylabel=ylabel, xscale=scale, ylim=(-0.06, None))
        if scale == "log":
            axes.set_xticks(
                x[::2] if len(x) > 3 else x,
                [f"{tick:.2g}" if tick < 10 else str(tick) for tick in (x[::2] if len(x) > 3 else x)],
            )
            axes.minorticks_off()
    all_axes[0].legend()
    table = [["Method", "The authors' J", "Ours"]]
    table += [
        [label, str(theirs), f"{ours:.5f}"] for (label, _, theirs), ours in zip(AUTHORS, data["authors"], strict=True)
    ]
    nudged = [["MDPO with α nudged by 1e-15"], [", ".join(f"{x:.5f}" for x in sorted(data["nudged"]))]]
    exact = [["Digits", "MDPO at α 1"], *([digits, f"{x:.5f}"] for digits, x in data["exact"].items())]
    experiment.publish_figure("tabular", figure, table, nudged, exact)


if __name__ == "__main__":
    main()
