"""What must not change a result: units, global generators, evaluation, and the form of the env's spaces."""

import importlib
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import (
    CONTINUOUS,
    FLAGS,
    parse_flags,
    read_final_return,
    read_untimed_rows,
    run_small,
    train_small,
)

import envs

SIGN = "--env-id toy_envs:Sign-v0"


@pytest.mark.parametrize("script", [*CONTINUOUS, "ppo"])
def test_training_does_not_depend_on_the_observations_units(script):
    task = "--env-id toy_envs:DiscreteSign-v0" if script == "ppo" else SIGN
    outputs = []
    for scale, offset in (1, 0), (1e-7, 0), (0.01, 1e6), (1e4, 0):
        agent = train_small(script, f"{task} --env-kwargs scale={scale} offset={offset}")
        outputs.append(agent.actor(agent.normalize(offset + scale * torch.tensor([[-1], [1]], dtype=torch.float64))))
    assert (outputs[0][0] - outputs[0][1]).abs().max() > 1e-3
    torch.testing.assert_close(outputs[1:], outputs[:1] * 3, atol=2e-4, rtol=0.02)


@pytest.mark.parametrize("script", CONTINUOUS)
def test_training_does_not_depend_on_the_rewards_units(script):
    agents = [train_small(script, f"{SIGN} --env-kwargs reward_scale={2.0**power}") for power in (0, -24, 20)]
    actions = [agent.act([[-1], [1]]) for agent in agents]
    np.testing.assert_allclose(actions[1:], actions[:1] * 2, atol=2e-4, rtol=0.02)


@pytest.mark.parametrize("generator", ["numpy", "python", "torch", "legacy"])
def test_a_seed_gives_one_run_and_evaluation_changes_nothing(generator):
    flags = f"{SIGN} --env-kwargs generator={generator}"
    for name, extra in {"a": "", "b": "--eval-interval 1", "c": "--seed 2"}.items():
        np.random.rand(), random.random(), torch.rand(1)
        assert run_small("ppo_continuous", f"{flags} {extra} --run-dir {name}") is None
    evaluated = [{name: x for name, x in row.items() if name != "charts/eval_return"} for row in read_untimed_rows("b")]
    assert read_untimed_rows("a") == evaluated != read_untimed_rows("c")


def test_training_leaves_the_callers_generators_as_they_were():
    def draw_numbers(function):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        function(args)
        return random.random(), np.random.rand(), torch.rand(1).item()

    args = parse_flags("a2c", FLAGS["a2c"])
    assert draw_numbers(importlib.import_module("a2c").train) == draw_numbers(lambda args: None)


@pytest.mark.parametrize("num_envs", [1, 4])
def test_evaluation_steps_through_an_envs_scenarios(num_envs):
    assert (
        run_small("a2c", f"--env-id toy_envs:Scenarios-v0 --num-envs {num_envs} --eval-episodes 10 --run-dir run")
        is None
    )
    assert read_final_return() == 4.5


@pytest.mark.parametrize("flags", ["", "--eval-interval 2"])
def test_a_simulator_that_allows_one_instance(flags):
    assert run_small("ppo_continuous", f"--env-id toy_envs:Exclusive-v0 --num-envs 1 {flags} --run-dir run") is None
    assert (read_final_return(), toy_envs.Exclusive.open_count) == (3, 0)


def test_a_task_with_no_time_limit_finishes(capsys):
    assert run_small("a2c", "--env-id toy_envs:Count3-v0 --env-kwargs truncate=false --run-dir run") is None
    assert read_final_return() == 10_000
    assert "2 were cut at 10000 steps" in capsys.readouterr().out


@pytest.mark.parametrize("kwargs", ["bound=3.4e38", "bound=inf", "obs_shape=(2,3,2)"])
@pytest.mark.parametrize("script", CONTINUOUS)
def test_unbounded_actions_and_any_observation_shape_train(script, kwargs):
    agent = train_small(script, f"{SIGN} --env-kwargs {kwargs}")
    env = gym.make("Sign-v0", **envs.parse_kwargs([kwargs]), disable_env_checker=True)
    assert -2 < env.step(agent.act(env.reset(seed=0)[0]))[1] <= 0


@pytest.mark.parametrize("kind", ["offset", "multi", "binary"])
@pytest.mark.parametrize("script", ["a2c", "ppo"])
def test_a_loaded_discrete_policy_returns_the_envs_action(script, kind):
    flags = f"--env-id toy_envs:DiscreteSign-v0 --env-kwargs kind={kind} --total-timesteps 1600 --run-dir run"
    assert run_small(script, f"{flags} --learning-rate 3e-3") is None
    agent, env = importlib.import_module(script).load("run"), toy_envs.DiscreteSign(kind)
    assert {sign: agent.act([sign]).tolist() for sign in (-1, 1)} == env.best_actions
    assert env.action_space.contains(agent.act([1]))


@pytest.mark.parametrize("script", CONTINUOUS)
def test_a_loaded_policy_takes_a_dict_and_acts_within_the_envs_bounds(script):
    assert run_small(script, "--env-id toy_envs:DictObs-v0 --run-dir run") is None
    agent, obs = importlib.import_module(script).load("run"), {"x": [0.5, -0.5], "mode": 1}
    action = agent.act(obs)
    assert (action.shape, action.dtype, action) == ((1,), np.float32, agent.act([0, 1, 0, 0.5, -0.5]))
    normalized_action = agent.actor(agent.normalize(torch.tensor([0, 1, 0, 0.5, -0.5]))).clamp(-1, 1).item()
    assert action[0] == pytest.approx(5 + 5 * normalized_action)
