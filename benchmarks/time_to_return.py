"""Seconds of training until a return on Walker2d-v4, for speed.py."""

import itertools
import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

import timing

GOAL, EVALUATION_GOAL = 3000, 4500
LONG_UPDATE = {"update_epochs": 8, "num_minibatches": 8, "learning_rate": 1e-3, "critic_learning_rate": 1e-3}
LONG_UPDATE |= {"init_log_std": -0.5}  # 64 gradient steps on each rollout, which suits Walker2d-v4 at 1M steps
PPO_COMMAND = f"ppo_continuous.py {timing.format_flags(LONG_UPDATE)}"


def get_seconds_to_goal(rows: timing.Rows) -> float:
    """When the mean of the last 32 training episodes first reaches the goal."""
    recent: deque[float] = deque(maxlen=32)
    for row in rows:
        recent += [row["charts/episodic_return"]] * row["charts/episodes"]
        if recent and sum(recent) / len(recent) >= GOAL:
            return row["charts/seconds"]
    return math.inf


def get_seconds_to_evaluation_goal(rows: timing.Rows) -> float:
    """When an evaluation of the mean action first reaches its goal. `charts/seconds` excludes evaluations."""
    return next((x["charts/seconds"] for x in rows if x.get("charts/eval_return", 0) >= EVALUATION_GOAL), math.inf)


def time_script(command: str, get_seconds: Callable[[timing.Rows], float], seed: int) -> float:
    timed = timing.time_script(f"{command} --seed {seed}", lambda rows: get_seconds(rows) < math.inf)
    return get_seconds([*timed.rows])


def time_sbx_ppo(python: str, seed: int) -> float:
    settings = timing.read_defaults("ppo_continuous") | LONG_UPDATE | {"seed": seed}
    rows = timing.time_peer(python, "SBX", "EnvPool", settings, f"--goal={GOAL}").rows
    return rows[-1][1] if rows[-1][2] >= GOAL else math.inf


def format_seconds(*values: float) -> str:
    return ", ".join(f"{x:.0f}".replace("inf", "never") for x in values)


def compare_times(contenders: Mapping[str, Callable[[int], float]], seeds: range) -> list[list[str]]:
    """Time each contender on each seed, in turns. The ratios are of medians, over the first contender's."""
    times: dict[str, list[float]] = defaultdict(list)
    for seed, (name, measure) in itertools.product(seeds, contenders.items()):
        times[name].append(measure(seed))
        print(f"{name}, seed {seed}: {times[name][-1]:.1f}", file=sys.stderr)
    table = [["Contender", "Median seconds", "Over the first row's", f"Seeds {seeds[0]} to {seeds[-1]}"]]
    for name, each in times.items():
        ratio = median(each) / median(next(iter(times.values())))
        table.append([name, format_seconds(median(each)), f"{ratio:.2f}", format_seconds(*each)])
    return table


def measure_times_to_goal(python: str, rounds: int) -> list[list[str]]:
    """Both sides have `LONG_UPDATE`. SBX also gets a minute with the settings of RL Baselines3 Zoo."""
    contenders = {
        "`ppo_continuous.py --compile`": partial(time_script, f"{PPO_COMMAND} --compile", get_seconds_to_goal),
        "SBX, our settings": partial(time_sbx_ppo, python),
    }
    table = compare_times(contenders, range(1, rounds + 1))
    settings = {"zoo_preset": "PPO", "env_id": "Walker2d-v4", "total_timesteps": 10**6, "seed": 1}
    steps, seconds, last = timing.time_peer(python, "SBX", "EnvPool", settings, "--timeout=60").rows[-1]
    table.append(
        ["SBX, the Zoo's settings", "", "", f"seed 1: return {last:.0f} at step {steps:,}, after {seconds:.0f} s"]
    )
    return table


def measure_times_to_evaluation_goal(_python: str, rounds: int) -> list[list[str]]:
    """Each run is evaluated about 30 times. The seeds are not those of the tuning."""
    commands = {"`ppo_continuous.py`": f"{PPO_COMMAND} --eval-interval 16"}
    commands["`vg_ppo_continuous.py`"] = "vg_ppo_continuous.py --eval-interval 20"
    contenders = {name: partial(time_script, x, get_seconds_to_evaluation_goal) for name, x in commands.items()}
    return compare_times(contenders, range(31, 31 + rounds))
