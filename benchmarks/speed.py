"""Our scripts beside Stable-Baselines3, sb3-contrib and SBX.

    python benchmarks/speed.py rate .venv-peers/bin/python     steps a second, and peak memory
    python benchmarks/speed.py vg-ppo .venv-peers/bin/python   VG-PPO's steps a second, beside SAC's
    python benchmarks/speed.py goal .venv-peers/bin/python     seconds to a Walker2d-v4 return of 3,000
    python benchmarks/speed.py vg-ppo-goal                     VG-PPO's and PPO's seconds to an evaluation of 4,500

Run it on a quiet machine. The contenders take turns, and each ratio is between runs of one round.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import timing

import curves
import time_to_return

WALKER, OWN_ENV = "Walker2d-v4", "plots.double_integrator:DoubleIntegrator-v0"
STEPS = 16 * 2048


class Comparison(NamedTuple):
    script: str
    task: str
    peers: list[str]
    simulators: tuple[str, ...] = ("EnvPool", "Gymnasium")


COMPARISONS = [
    *(Comparison("ppo_continuous", x, ["SBX", "Stable-Baselines3"]) for x in (WALKER, "Hopper-v4", "HalfCheetah-v4")),
    Comparison("ppo", "CartPole-v1", ["Stable-Baselines3"]),
    Comparison("ppo_continuous", OWN_ENV, ["Stable-Baselines3"], ("Gymnasium",)),
    Comparison("trpo_continuous", WALKER, ["sb3-contrib"]),
]


def format_ratios(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def format_rows(
    task: str, ours: dict[str, list[timing.Timed]], peers: dict[str, list[timing.Timed]]
) -> list[list[str]]:
    """A row for each of `ours`, with its rate over that of each round's fastest peer."""
    fastest = max(peers, key=lambda name: median(run.rate for run in peers[name]))
    peer_rates = [max(runs[i].rate for runs in peers.values() if i < len(runs)) for i in range(len(peers[fastest]))]
    rows = []
    for name, runs in ours.items():
        ratios = [run.rate / rate for run, rate in zip(runs, peer_rates, strict=True)]
        rates = (curves.format_number(float(f"{median(x.rate for x in each):.3g}")) for each in (runs, peers[fastest]))
        ratio = format_ratios(ratios)
        memory = " and ".join(f"{max(x.megabytes for x in each):,.0f}" for each in (runs, peers[fastest]))
        rows.append([task.rpartition(":")[2], f"`{name}`", next(rates), fastest, next(rates), ratio, memory])
    print(*rows, sep="\n", file=sys.stderr)
    return rows


def compare_rates(python: str, comparison: Comparison, rounds: int) -> list[list[str]]:
    """The first round finds each peer's faster simulator, and later rounds use that one alone."""
    script, task, peer_names, simulators = comparison
    ours: dict[str, list[timing.Timed]] = defaultdict(list)
    peers: dict[str, list[timing.Timed]] = defaultdict(list)
    commands = [f"{script}.py"] + [f"{script}.py --compile"] * script.startswith("ppo")
    for seed in range(1, rounds + 1):
        task_settings = {"env_id": task, "total_timesteps": STEPS, "seed": seed, "eval_episodes": 1}
        for command in commands:
            ours[command].append(timing.time_script(f"{command} {timing.format_flags(task_settings)}"))
        settings = timing.read_defaults(script) | task_settings
        for peer in peer_names:
            labels = {simulator: f"{peer} on {simulator}" for simulator in simulators}
            for simulator in simulators if seed == 1 else [max(labels, key=lambda x: peers[labels[x]][0].rate)]:
                peers[labels[simulator]].append(timing.time_peer(python, peer, simulator, settings))
    return format_rows(task, ours, {name: runs for name, runs in peers.items() if len(runs) == rounds})


def measure_rates(python: str, rounds: int) -> list[list[str]]:
    table = [["Task", "Ours", "Steps/s", "The fastest peer", "Steps/s", "Ratio", "Peak MB"]]
    for comparison in COMPARISONS:
        table += compare_rates(python, comparison, rounds)
    return table


def measure_vg_ppo_rates(python: str, rounds: int) -> list[list[str]]:
    """VG-PPO's first 60 iterations take extra model steps, so its rate is that of the 20 iterations after those."""
    rates = defaultdict(list)
    for seed in range(1, rounds + 1):
        for task in WALKER, "Humanoid-v4":
            flags = f"--env-id {task} --total-timesteps {80 * 512} --seed {seed} --eval-episodes 1"
            rates[f"VG-PPO, {task}"].append(timing.time_script(f"vg_ppo_continuous.py {flags}", skip=60).rate)
        settings = {"zoo_preset": "SAC", "env_id": WALKER, "total_timesteps": 1500, "seed": seed}
        rates[f"SBX's SAC, {WALKER}"].append(timing.time_peer(python, "SBX", "Gymnasium", settings).rate)
    table = [["Contender", "Steps/s", "VG-PPO's rate on Walker2d over it"]]
    for name, values in rates.items():
        ratios = [ours / other for ours, other in zip(rates[f"VG-PPO, {WALKER}"], values, strict=True)]
        table.append([name, f"{median(values):,.0f}", format_ratios(ratios)])
    return table


def main() -> None:
    benchmarks = {  # the function, and its default number of rounds
        "rate": (measure_rates, 3),
        "vg-ppo": (measure_vg_ppo_rates, 2),
        "goal": (time_to_return.measure_times_to_goal, 7),
        "vg-ppo-goal": (time_to_return.measure_times_to_evaluation_goal, 5),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("python", type=Path, nargs="?", default=".venv-peers/bin/python", help="the peers' Python")
    parser.add_argument("--rounds", type=int, help=f"by default { {name: x[1] for name, x in benchmarks.items()} }")
    args = parser.parse_args()
    if args.benchmark != "vg-ppo-goal" and not args.python.is_file():
        sys.exit(f"error: the peers' Python, {args.python}, does not exist; docs/speed.md says how to install it")
    measure, rounds = benchmarks[args.benchmark]
    print(curves.format_markdown(measure(str(args.python.absolute()), args.rounds or rounds)))


if __name__ == "__main__":
    main()
