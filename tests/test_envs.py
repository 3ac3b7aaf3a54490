"""Our tasks, and the vector interface."""

import os
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from gymnasium.utils.env_checker import check_env
from helpers import (
    ROOT,
    build_spaces,
)

import envs

DELAYED = ["DelayedRewardLookup-v0", "DelayedRewardLine-v0"]


@pytest.mark.parametrize("env_id", [*DELAYED, "DecisionMaze-v0", "DecisionCorridor-v0"])
def test_tasks_pass_gymnasiums_checker_with_no_warning(env_id):
    with warnings.catch_warnings(record=True, action="always") as caught:
        check_env(gym.make(env_id).unwrapped)
    assert [str(warning.message) for warning in caught] == []


@pytest.mark.parametrize(("length", "memory"), [(50, 25), (7, 2), (6, 5)])
@pytest.mark.parametrize("env_id", DELAYED)
def test_each_reward_pays_for_one_action(env_id, length, memory):
    env = gym.make(env_id, length=length, memory=memory)
    env.reset()
    actions = np.random.default_rng(0).uniform(-1, 1, (length, 1)).astype(np.float32)
    _, rewards, terminated, truncated, _ = zip(*map(env.step, actions), strict=True)
    expected = -((actions[:memory, 0] - env.unwrapped.targets) ** 2)
    np.testing.assert_allclose(rewards, [0] * (length - memory) + [*expected], atol=1e-6)
    assert terminated == (False,) * (length - 1) + (True,)
    assert not any(truncated)


@pytest.mark.parametrize("decision", [0, 1])
def test_the_maze_pays_the_first_decision_on_the_key(decision):
    env = gym.make("DecisionMaze-v0", render_mode="ansi")
    env.reset()
    left, right, down = 0, 1, 3
    for move in [down, down, right, right, right]:
        env.step(np.array([move, 1 - decision]))
    assert env.render() == "...#...\n...#...\n...A...\n...#...\n...#..G\nmemory 0"
    env.step(np.array([right, decision]))
    outcomes = [env.step(np.array([move, 1 - decision]))[1:3] for move in [left, right, right, right, down, down]]
    assert outcomes == [(0, False)] * 5 + [(2 * decision - 1, True)]


@pytest.mark.parametrize("first", [0, 1])
def test_the_corridor_pays_the_first_decision(first):
    env = gym.make("DecisionCorridor-v0")
    env.reset()
    outcomes = [env.step(action)[1:3] for action in [first] + [1 - first] * 9]
    assert outcomes == [(0, False)] * 9 + [(2 * first - 1, True)]
    assert len(env.unwrapped.states) == 20


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Hopper-v4"])
def test_neighbouring_seeds_share_no_start(env_id):
    env, starts = envs.VectorEnv(env_id, {}, 4), set()
    for seed in 1, 2:
        env.reset(seed)
        starts |= set(map(bytes, env.obs))
    assert len(starts) == 8


def test_long_episodes_are_staggered_once_and_only_whole_ones_are_logged():
    env = envs.VectorEnv("Count3-v0", {"length": 1000, "max_episode_steps": 400}, 4)
    env.rollout_length = 64
    env.reset(0)
    next_obs, _, terminated, truncated = map(np.array, zip(*(env.step(np.zeros(4)) for _ in range(800)), strict=True))
    ends = [(column.nonzero()[0] + 1).tolist() for column in truncated.T]
    assert ends == [[400, 800], [100, 500], [200, 600], [300, 700]]
    assert next_obs[99:101, 1, 0].tolist() == [100, 1]
    assert not terminated.any()
    assert [episode[1:3] for episode in env.episodes] == [(400, 400)] * 5


@pytest.mark.parametrize(("limit", "rollout_length"), [(200, 8), (400, 400)])
def test_episodes_that_are_short_or_fit_a_rollout_are_not_staggered(limit, rollout_length):
    env = envs.VectorEnv("Count3-v0", {"length": 1000, "max_episode_steps": limit}, 4)
    env.rollout_length = rollout_length
    env.reset(0)
    for _ in range(limit):
        env.step(np.zeros(4))
    assert len(env.episodes) == 4


def test_the_whole_action_range_is_reachable():
    env = envs.VectorEnv("DictObs-v0", {}, 5)
    env.reset(0)
    env.step(np.array([[-3], [-1], [0.2], [1], [3]]))
    assert toy_envs.DictObs.recorded_actions[-5:] == [0, 0, 6, 10, 10]
    assert env.obs.shape == (5, 5)


def test_a_hidden_time_limit_is_staggered_once_it_is_seen():
    env = envs.VectorEnv("Count3-v0", {"length": 400}, 4)
    env.rollout_length = 64
    env.reset(0)
    truncated = np.array([env.step(np.zeros(4))[3] for _ in range(1000)])
    ends = [(column.nonzero()[0] + 1).tolist() for column in truncated.T]
    assert ends == [[400, 800], [400, 500, 900], [400, 600, 1000], [400, 700]]
    assert [episode.length for episode in env.episodes] == [400] * 7


def test_a_staggered_episode_is_not_logged_even_if_it_ends_early():
    env = envs.VectorEnv("Count3-v0", {"max_episode_steps": 400}, 4)
    env.rollout_length = 64
    env.reset(0)
    for _ in range(3):
        env.step(np.zeros(4))
    assert [episode.env_index for episode in env.episodes] == [0]


def test_evaluation_does_not_favour_short_episodes():
    returns = envs.evaluate(np.zeros_like, "TwoLengths-v0", {}, episodes=60, seed=0)
    assert 20 < returns.count(300) < 40
    assert returns.count(300) + returns.count(15) == 60


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-np.inf, np.inf, [-3, 0, 3]),
        (-3.4e38, 3.4e38, [-3, 0, 3]),
        (5, np.inf, [5, 6, 9]),
        (-3.4e38, 2, [-2, 1, 2]),
        (4, 4, [4, 4, 4]),
    ],
)
def test_unbounded_actions_are_not_scaled(low, high, expected):
    spaces, actions = build_spaces(action_space=gym.spaces.Box(low, high, (1,))), torch.tensor([[-3.0], [0], [3]])
    assert spaces.to_env_units(actions.numpy()).ravel().tolist() == expected
    assert spaces.to_env_units(spaces.clip(actions)).ravel().tolist() == expected


def test_flattening_equals_gymnasiums():
    parts = gym.spaces.MultiDiscrete([2, 3], start=[1, -1]), gym.spaces.MultiBinary(3), gym.spaces.Box(0, 1, (2, 3))
    space = gym.spaces.Dict({"b": gym.spaces.Tuple(parts), "a": gym.spaces.Discrete(4, start=2)}, seed=0)
    layout, batched_space = envs.serialize_space(space), gym.vector.utils.batch_space(space, 5)
    batch = batched_space.sample()
    observations = [*gym.vector.utils.iterate(batched_space, batch)]
    expected = [gym.spaces.flatten(space, obs) for obs in observations]
    np.testing.assert_array_equal(envs.flatten_obs(layout, batch), expected)
    np.testing.assert_array_equal(envs.flatten_obs(layout, envs.stack_obs(layout, observations)), expected)
    np.testing.assert_array_equal(envs.flatten_obs(layout, obs := space.sample()), gym.spaces.flatten(space, obs))


def test_stacking_accepts_one_number_in_any_shape():
    assert envs.stack_obs(["array", [1]], [0.5, np.array([2.0]), [[3]]]).tolist() == [[0.5], [2], [3]]


def test_stacking_checks_the_shape_of_each_observation():
    with pytest.raises(ValueError, match=r"shape \(3, 2\), and its space has shape \(2, 3\)"):
        envs.stack_obs(["array", [2, 3]], [np.zeros((2, 3)), np.zeros((3, 2))])


@pytest.mark.parametrize(
    "words",
    [
        ["a=1", "b=[0.5,2]", "c=false", "d=x.xml"],
        ["a=1 b=[0.5, 2] c=FALSE d=x.xml"],
        ["a=1,", "b=[0.5,2],c=False,d='x.xml'"],
        ['{"a": 1, "b": [0.5, 2], "c": false, "d": "x.xml"}'],
        ["{'a':", "1, 'b': [0.5, 2], 'c': False, 'd': 'x.xml'}"],
    ],
)
def test_env_kwargs_as_people_type_them(words):
    assert envs.parse_kwargs(words) == {"a": 1, "b": [0.5, 2], "c": False, "d": "x.xml"}


def test_text_in_env_kwargs_stays_text():
    assert envs.parse_kwargs(['{"file": "it\'s (a) True inf.xml"}']) == {"file": "it's (a) True inf.xml"}
    assert envs.parse_kwargs(["file=robot (1).xml"]) == {"file": "robot (1).xml"}


def test_slurm_limits_the_default_threads():
    command = [sys.executable, "-c", "import envs, sys; print(envs.CORE_COUNT, 'torch' in sys.modules)"]
    assert subprocess.check_output(command, cwd=ROOT, env=os.environ | {"SLURM_CPUS_PER_TASK": "1"}) == b"1 False\n"
