"""One run of a peer's algorithm, for speed.py. It runs in the peers' environment, and prints one JSON line.

Its settings are JSON: those of one of our scripts, by the names in `Args`, or the name of a preset of RL Baselines3
Zoo. The line lists [steps, seconds, mean return of the last 32 episodes] at the start and after each update.
"""

import argparse
import ctypes
import importlib
import json
import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

ZOO_PPO = {"n_steps": 512, "batch_size": 32, "n_epochs": 20, "ent_coef": 5.85e-4, "learning_rate": 5.05e-5}
ZOO_PPO |= {"clip_range": 0.1, "max_grad_norm": 1, "vf_coef": 0.872}
ZOO_SAC = {"learning_starts": 100}  # the Zoo waits for 10,000 steps, which are not timed
ZOO_PRESETS: dict[str, tuple[str, dict[str, Any]]] = {"PPO": ("PPO", ZOO_PPO), "SAC": ("SAC", ZOO_SAC)}  # for Walker2d


def convert_settings(library: str, settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The peer's algorithm and options for the settings of our PPO or TRPO. A peer has one learning rate."""
    silu = importlib.import_module("flax.linen").silu if library == "sbx" else torch.nn.SiLU  # quicker than their tanh
    rate = settings.get("learning_rate", settings["critic_learning_rate"])
    options = {name: settings[name] for name in ("gamma", "gae_lambda")} | {
        "n_steps": settings["num_steps"],
        "batch_size": settings["num_envs"] * settings["num_steps"] // settings["num_minibatches"],
        "learning_rate": lambda remaining: rate * remaining,
        "policy_kwargs": {"net_arch": [64, 64], "log_std_init": settings.get("init_log_std", 0), "activation_fn": silu},
    }
    if "cg_steps" in settings:
        options |= {"n_critic_updates": settings["update_epochs"], "cg_max_steps": settings["cg_steps"]}
        return "TRPO", options | {"target_kl": settings["target_kl"]}
    options |= {"n_epochs": settings["update_epochs"], "clip_range": settings["clip_coef"]}
    return "PPO", options | {"ent_coef": settings["ent_coef"] / 2}  # the mean of ours, which decays


class Pool(VecEnv):
    """EnvPool behind the peers' interface, which expects an ended episode restarted within the same step."""

    def __init__(self, env_id: str, num_envs: int, seed: int) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(
            env_id, num_envs=num_envs, seed=seed, num_threads=len(os.sched_getaffinity(0))
        )
        super().__init__(num_envs, self.pool.observation_space, self.pool.action_space)

    def reset(self) -> Any:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, _ = self.pool.step(self.actions)
        infos: list[dict[str, Any]] = [{} for _ in obs]
        if len(ended := (terminated | truncated).nonzero()[0]):
            for i in ended:
                infos[i] = {"terminal_observation": obs[i].copy(), "TimeLimit.truncated": not terminated[i]}
            obs[ended] = self.pool.reset(ended.astype(np.int32))[0]
        return obs, rewards, terminated | truncated, infos

    def get_attr(self, *_: Any, **__: Any) -> list[Any]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


class Log(BaseCallback):
    def __init__(self, goal: float, timeout: float) -> None:
        super().__init__()
        self.goal, self.timeout, self.start_time = goal, timeout, time.perf_counter()
        self.rows: list[tuple[int, float, float]] = []
        self.is_running = True

    def _on_step(self) -> bool:
        return self.is_running

    def _on_rollout_start(self) -> None:
        recent = [episode["r"] for episode in self.model.ep_info_buffer or []][-32:]
        self.rows.append((self.num_timesteps, time.perf_counter() - self.start_time, float(np.mean(recent or [0]))))
        self.is_running = self.rows[-1][2] < self.goal and self.rows[-1][1] < self.timeout

    _on_training_end = _on_rollout_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("simulator")
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("--goal", type=float, default=math.inf, help="stop at this mean return")
    parser.add_argument("--timeout", type=float, default=math.inf, help="stop after this many seconds")
    args = parser.parse_args()
    torch.set_num_threads(1)  # faster than more, for networks this small
    settings = args.settings
    env_id, seed, num_envs = settings["env_id"], settings["seed"], settings.get("num_envs", 1)
    algorithm, options = ZOO_PRESETS.get(settings.get("zoo_preset")) or convert_settings(args.library, settings)
    if args.simulator == "EnvPool":
        env: Any = VecMonitor(Pool(env_id, num_envs, seed))
    else:
        (library,) = Path(importlib.import_module("mujoco").__path__[0]).glob("libmujoco.*")
        ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "mjcb_time").value = None  # as envs.py does, on Python 3.15
        env = make_vec_env(env_id, num_envs, seed)  # one process: one for each env is slower on two cores
    if algorithm != "SAC":
        env = VecNormalize(env, gamma=options.get("gamma", 0.99))
    algorithm_class = getattr(importlib.import_module(args.library), algorithm)
    agent = algorithm_class("MlpPolicy", env, seed=seed, device="cpu", **options)
    agent.learn(settings["total_timesteps"], log := Log(args.goal, args.timeout), log_interval=None)
    print(json.dumps(log.rows))


if __name__ == "__main__":
    main()
