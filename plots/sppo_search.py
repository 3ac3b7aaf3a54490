"""The search for each surrogate's settings. Each candidate runs for 200,000 steps on three tasks, with a tuning seed.
Short runs favour large steps, so for both forms of sPPO the best ones then run for 1M steps, beside milder settings."""

import curves
import experiment
import numpy as np
import torch

TASKS = ["Walker2d-v4", "Hopper-v4", "HalfCheetah-v4"]
CANDIDATE_COUNTS = {"sppo": 24, "sppo-pessimistic": 14, "smdpo": 8, "mdpo": 8}
BUDGET, SEED = "--total-timesteps 200000 --eval-episodes 1", 101
FULL_BUDGET = "--total-timesteps 1000000 --compile"
SHARED = "--gae-lambda 0.93 --critic-learning-rate 1e-3"  # the flags that are not named have sPPO's defaults
FINALIST_COUNTS = {"sppo": 2, "sppo-pessimistic": 1}
EXTRA_FINALISTS = {
    "sppo": [  # the best candidate with a third of its rate; the result of about 50 full runs on Walker2d-v4
        "--clip-coef 0.29 --learning-rate 0.00045 --update-epochs 9 --init-log-std -0.3 --ent-coef 0.011",
        "--clip-coef 0.35 --learning-rate 0.00045 --update-epochs 8 --init-log-std -0.1 --ent-coef 0"
        " --gae-lambda 0.9 --critic-learning-rate 6e-4",
    ],
    "sppo-pessimistic": [  # settings with which PPO does well at these 64 gradient steps
        "--clip-coef 0.2 --learning-rate 0.001 --update-epochs 8 --init-log-std -0.5 --ent-coef 0.01"
    ],
}


def list_candidates(surrogate: str) -> list[str]:
    """The flags of each candidate, from a Sobol sequence. Rates and step sizes are uniform in their logarithms."""
    candidates = []
    for rate, step, epochs, std, bonus in torch.quasirandom.SobolEngine(5, True, 0).draw(CANDIDATE_COUNTS[surrogate]):
        step_flag = f"--clip-coef {0.1 * 7**step:.2g}" if "sppo" in surrogate else f"--eta {0.1 * 20**step:.2g}"
        flags = f"--surrogate {surrogate} {step_flag} --learning-rate {2e-4 * 10**rate:.2g}"
        flags += (
            f" --update-epochs {3 + int(8 * epochs)} --init-log-std {-0.7 * std:.1f} --ent-coef {0.015 * bonus:.3f}"
        )
        candidates.append(flags)
    return candidates


def list_commands(flags: str, budget: str = BUDGET) -> list[str]:
    return [f"sppo_continuous.py --env-id {task} {budget} {SHARED} {flags}" for task in TASKS]


def measure_returns(candidates: list[str], budget: str, seed: int) -> curves.Array:
    """Training returns, [candidates, tasks]."""
    results = experiment.measure_commands([x for flags in candidates for x in list_commands(flags, budget)], [seed])
    return np.reshape([runs[0]["score"] for runs in results.values()], (len(candidates), len(TASKS)))


def rank_candidates(returns: curves.Array) -> curves.Array:
    """Indices from best to worst, by the return over the candidates' mean on each task, averaged over the tasks."""
    return np.argsort(-(returns / returns.mean(0)).mean(1))


def main() -> None:
    table = [["The best candidate", "Out of", "Steps", *TASKS]]

    def run_round(candidates: list[str], budget: str, seed: int) -> list[str]:
        returns = measure_returns(candidates, budget, seed)
        order, steps = rank_candidates(returns), int(budget.split()[1])
        scores = map(curves.format_number, returns[order[0]].round())
        table.append([f"`{candidates[order[0]]}`", str(len(candidates)), f"{steps:,}", *scores])
        return [candidates[index] for index in order]

    for surrogate in CANDIDATE_COUNTS:
        ranked_candidates = run_round(list_candidates(surrogate), BUDGET, SEED)
        if surrogate in FINALIST_COUNTS:
            extra_finalists = [f"--surrogate {surrogate} {flags}" for flags in EXTRA_FINALISTS[surrogate]]
            run_round(ranked_candidates[: FINALIST_COUNTS[surrogate]] + extra_finalists, FULL_BUDGET, SEED + 1)
    print(curves.format_markdown(table))


if __name__ == "__main__":
    main()
