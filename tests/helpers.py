"""Functions that run the scripts on tiny problems."""

import importlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym

import envs

ROOT = Path(__file__).resolve().parent.parent
SMALL = "--num-envs 2 --num-steps 8 --eval-episodes 2"
SIZES = {  # four iterations of each
    "ppo_continuous": f"{SMALL} --total-timesteps 64 --update-epochs 1",
    "sppo_continuous": f"{SMALL} --total-timesteps 64 --update-epochs 1",
    "trpo_continuous": f"{SMALL} --total-timesteps 64 --update-epochs 1",
    "vg_ppo_thesis": f"{SMALL} --total-timesteps 64 --update-epochs 1 --model-steps 1",
    "svg_continuous": f"{SMALL} --total-timesteps 64 --model-steps 1",
    "a2c": f"{SMALL} --total-timesteps 64",
    "vg_ppo_continuous": f"{SMALL} --total-timesteps 64 --model-steps 1 --critic-steps 1 --actor-steps 2"
    " --model-width 8 --critic-width 8",
    "ppo": f"{SMALL} --total-timesteps 64 --update-epochs 1",
    "vg_markov": f"{SMALL} --total-timesteps 64",
    "sso_imitation": f"{SMALL} --num-rounds 4 --inner-steps 2",
    "fma_pg_tabular": "--num-iterations 4",
    "decision_aware_tabular": "--num-iterations 4",
}
SCRIPTS = list(SIZES)
CONTINUOUS, CHECKPOINTED, TABULAR = SCRIPTS[:7], SCRIPTS[:10], SCRIPTS[10:]
MODEL_BASED = ["vg_ppo_thesis", "svg_continuous", "vg_ppo_continuous"]
TASKS = dict.fromkeys(CONTINUOUS, "--env-id Pendulum-v1 --env-kwargs max_episode_steps=10") | {
    "ppo": "--env-id CartPole-v1 --env-kwargs max_episode_steps=10",
    "vg_markov": "--env-id DecisionCorridor-v0",
    "sso_imitation": "--env-id Hopper-v4 --env-kwargs max_episode_steps=10",
}
FLAGS = {script: f"{TASKS.get(script, '')} {sizes}" for script, sizes in SIZES.items()}
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
OFFLINE |= {f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")}


def run_main(script, flags=""):
    """Run a script's `main` in this process. Returns None, or the exit code or message."""
    with mock.patch.object(sys, "argv", [script, *shlex.split(flags)]):
        try:
            importlib.import_module(script).main()
        except SystemExit as error:
            return error.code


def run_small(script, flags=""):
    """Four iterations, on the script's test task unless `flags` names another."""
    return run_main(script, f"{SIZES[script] if '--env-id' in flags else FLAGS[script]} {flags}")


def parse_flags(script, flags):
    module = importlib.import_module(script)
    return envs.parse_args(module.__file__, module.Args, shlex.split(flags))


def train_small(script, flags="", callback=None):
    args = parse_flags(script, f"{SIZES[script] if '--env-id' in flags else FLAGS[script]} {flags}")
    return importlib.import_module(script).train(args, callback)


def run_until_signal(script, flags, step=32, number=signal.SIGTERM):
    """Send a signal during the iteration that ends at `step`, and return the exit code."""
    log = envs.Run.log

    def log_and_signal(run, metrics):
        log(run, metrics)
        if run.env.steps == step:
            signal.raise_signal(number)

    with mock.patch.object(envs.Run, "log", log_and_signal):
        return run_small(script, flags)


def assert_error_line(message, *causes):
    """An exit message must be one line that names each of the causes."""
    assert isinstance(message, str), message
    assert message.startswith("error: ")
    assert "\n" not in message
    assert all(cause in message for cause in causes), message


def start_process(file, flags, env=None, **options):
    """Start a real process, with no terminal."""
    return subprocess.Popen(
        [sys.executable, str(ROOT / file), *shlex.split(flags)],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")} | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def read_rows(directory):
    def reject_constant(constant):
        raise ValueError(f"{constant} is not strict JSON")

    lines = Path(directory, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=reject_constant) for line in lines]


def read_untimed_rows(directory):
    timings = "charts/SPS", "charts/seconds"
    return [{name: x for name, x in row.items() if name not in timings} for row in read_rows(directory)]


def read_final_return(directory="run"):
    return read_rows(directory)[-1]["eval/episodic_return"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.name != ".lock"}


def build_spaces(obs_size=1, action_size=1, action_space=None):
    action_space = action_space or gym.spaces.Box(-1, 1, (action_size,))
    env = SimpleNamespace(observation_space=gym.spaces.Box(-1, 1, (obs_size,)), action_space=action_space)
    return envs.Spaces.from_env("test", env)


def import_edited_copy(script, name, *replacements):
    """Write a user's copy of a script to the working directory, and import it. Each replacement is (old, new)."""
    source = (ROOT / f"{script}.py").read_text()
    for old, new in replacements:
        assert old in source, old
        source = source.replace(old, new)
    (path := Path(f"{name}.py").absolute()).write_text(source)
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    exec(compile(source, path, "exec"), vars(module))
    return module
