"""Ordinary edits to a copy of a script: to its networks, and to its flags."""

import datetime
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    FLAGS,
    import_edited_copy,
    parse_flags,
    read_final_return,
    run_main,
    run_small,
)

import envs
import ppo_continuous

TASK = "--env-id toy_envs:Sign-v0 --num-envs 16 --num-steps 4 --total-timesteps 2560 --run-dir run"
MINIBATCHED = f"{TASK} --num-minibatches 1 --update-epochs 4 --learning-rate 3e-3 --init-log-std -1"
LEARNING_FLAGS = {"ppo_continuous": MINIBATCHED, "sppo_continuous": MINIBATCHED, "vg_ppo_thesis": MINIBATCHED}
LEARNING_FLAGS |= {
    "a2c": f"{TASK} --total-timesteps 5120",
    "svg_continuous": f"{TASK} --horizon 1 --true-reward --total-timesteps 3840",
}
LOG_STD = "        self.log_std = nn.Parameter("
EDITS = {
    "zero_grad": [
        (
            "            rollout = collect_rollout(",
            "            agent.zero_grad()\n            rollout = collect_rollout(",
        )
    ],
    "shared trunk": [("1, output_gain=1.0)\n", "1, output_gain=1.0)\n        self.critic[0] = self.actor[0]\n")],
    "state-dependent std": [
        (LOG_STD, f"        self.std_head = build_mlp(spaces.obs_size, spaces.action_size, 0.01)\n{LOG_STD}"),
        ("return self.actor(obs), self.log_std", "return self.actor(obs), self.log_std + self.std_head(obs)"),
    ],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("script", LEARNING_FLAGS)
def test_an_edited_script_learns_with_every_parameter(script, edit):
    """The first policy's return is −0.5."""
    module = import_edited_copy(script, "my_script", *EDITS[edit])
    args = parse_flags("my_script", LEARNING_FLAGS[script])
    early = {name: x.clone() for name, x in module.train(args, lambda metrics: True).named_parameters()}
    module.train(args)
    assert read_final_return() > -0.25
    assert not any(torch.equal(x, early[name]) for name, x in module.load("run").named_parameters())


NEW_FLAGS = """
    hidden_sizes: tuple[int, ...] = (64,)
    note_path: Path | None = None
    color: Color = Color.RED
    offset: float = -1.0
    limit: float = 1.0
    extra: Extra = field(default_factory=Extra)
    day: datetime.date = datetime.date(2020, 1, 1)
    tags: set[str] = field(default_factory=set)
    weights: dict[int, float] = field(default_factory=dict)
    num_envs:"""
NEW_TYPES = """import datetime, enum
Color = enum.Enum("Color", "RED BLUE")

@dataclass
class Extra:
    size: int = 0
    paths: list[Path] = field(default_factory=list)

@dataclass
class Args:"""


def test_a_new_field_of_any_type_is_a_flag_and_older_runs_still_open(capsys):
    flags = f"{FLAGS['ppo_continuous']} --run-dir runs/"
    import_edited_copy("ppo_continuous", "my_ppo")
    assert run_main("my_ppo", f"{flags}old") is None
    edits = (
        ("@dataclass\nclass Args:", NEW_TYPES),
        ("\n    num_envs:", NEW_FLAGS),
        ("=0.01)", "=0.01, width=args.hidden_sizes[0])"),
    )
    module = import_edited_copy("ppo_continuous", "my_ppo", *edits)
    values = "--hidden-sizes 5 7 --note-path a/b --color BLUE --offset -1e-3 --limit inf --extra.paths c --extra.size 2"
    args = parse_flags("my_ppo", f"{flags}new {values} --day 2021-02-03 --tags x y --weights 3 0.5")
    assert (args.hidden_sizes, args.limit, args.day) == ((5, 7), math.inf, datetime.date(2021, 2, 3))
    module.train(args, lambda metrics: True)
    assert parse_flags("my_ppo", "--run-dir runs/new") == args
    assert run_main("my_ppo", "--run-dir runs/new") is run_main("my_ppo", "--run-dir runs/old") is None
    assert [module.load(f"runs/{name}").actor[0].out_features for name in ("old", "new")] == [64, 5]
    assert run_main("curves", "runs") is None
    assert capsys.readouterr().out.count("| my_ppo ") == 2


def test_a_wandb_sweep_agents_flags():
    flags = """--anneal_lr=False --norm_obs=true --num_envs=4.0 --init_log_std=-1e-1 "--log_info=['a', 'b']" """
    args = parse_flags("ppo_continuous", f"""{flags} "--env_kwargs={{'g': 2.0}}" --init_from=None""")
    changes = {"num_envs": 4, "init_log_std": -0.1, "log_info": ["a", "b"], "env_kwargs": {"g": 2.0}}
    assert args == ppo_continuous.Args(anneal_lr=False, **changes)


def test_numpy_values_are_stored_as_numbers():
    sizes = {"num_envs": np.int32(2), "num_steps": 8.0, "total_timesteps": np.float32(16), "eval_episodes": 1}
    args = ppo_continuous.Args("Pendulum-v1", {"g": np.float64(2)}, np.int64(1), run_dir=Path("run"), **sizes)
    ppo_continuous.train(args)
    saved = json.loads(Path("run/config.json").read_text())["args"]
    assert (saved["seed"], saved["num_steps"], saved["env_kwargs"]) == (1, 8, {"g": 2})
    assert run_main("ppo_continuous", "--run-dir run") is None


def test_repeated_env_kwargs_merge_and_tuples_survive_a_resume():
    flags = "--env-id Hopper-v4 --env-kwargs healthy_z_range=(0.7,inf) --env-kwargs max_episode_steps=5 --run-dir run"
    assert run_small("a2c", flags) is None
    assert parse_flags("a2c", "--run-dir run").env_kwargs == {
        "healthy_z_range": (0.7, math.inf),
        "max_episode_steps": 5,
    }
    assert envs.read_config(Path("run"))["args"]["env_kwargs"]["healthy_z_range"] == [0.7, 1e308]
