"""The maths of vg_ppo_continuous.py."""

from types import SimpleNamespace

import pytest
import torch
from helpers import (
    build_spaces,
    read_final_return,
    read_rows,
    run_main,
)
from torch import nn

import vg_ppo_continuous as vg


@pytest.mark.parametrize("horizon", [1, 3, 6])
def test_the_scan_equals_autograd(horizon, float64_default):
    """The oracle unrolls the model from each step, on the observed states, and mixes in Q as a linear function."""
    network, gamma = vg.build_mlp(5, 4, output_gain=1.0), 0.9
    obs, actions, q_gradients, lambdas = (
        torch.randn(6, 2, 3),
        torch.randn(6, 2, 2),
        torch.randn(6, 2, 3),
        torch.rand(6, 2),
    )
    lambdas[2, 0] = lambdas[-1] = 0

    def step_model(states, actions):
        outputs = network(torch.cat([states, actions], -1))
        return outputs[..., :3], outputs[..., 3]

    def estimate_value(t, state, action, depth):
        next_state, reward = step_model(state, action)
        if t == 5:
            return reward
        next_state = obs[t + 1] + next_state - next_state.detach()
        value = (q_gradients[t + 1] * next_state).sum(-1)
        if depth > 1:
            value = value.lerp(estimate_value(t + 1, next_state, actions[t + 1], depth - 1), lambdas[t + 1])
        return reward + gamma * value

    expected = [
        torch.func.grad(lambda a, t=t: estimate_value(t, obs[t], a, horizon).sum())(actions[t]) for t in range(6)
    ]
    actual = vg.backpropagate_action_gradients(step_model, (obs, actions), q_gradients, lambdas, gamma, horizon, 1e9)
    torch.testing.assert_close(actual, torch.stack(expected))


def test_the_scans_growth_is_limited():
    zeros, lambdas = torch.zeros(4, 1, 1), torch.tensor([[1.0], [1], [1], [0]])
    arguments = (zeros, zeros), 1 - lambdas[..., None], lambdas, 1.0, 4, 1.5
    gradients = vg.backpropagate_action_gradients(lambda s, a: (3 * s + a, 0 * a[..., 0]), *arguments)
    assert gradients.flatten().tolist() == pytest.approx([2.25, 1.5, 1, 0])


@pytest.mark.parametrize(
    ("lam", "terminated", "expected"),
    [
        (1, False, [3.375, 4.75, 7.5]),
        (1, True, [1.75, 1.5, 1]),
        (0, False, [6.5, 7, 7.5]),
        (0.5, False, [5.21875, 5.875, 7.5]),
    ],
)
def test_the_returns_by_hand(lam, terminated, expected):
    """Two episodes of three steps, with reward 1, V(s_t+1) = t + 11 and γ = 0.5."""
    dones, next_values = torch.tensor([[False], [False], [True]] * 2), torch.tensor([[11.0], [12], [13]] * 2)
    lambdas = vg.compute_lambdas(dones, float(lam), 6)
    returns = vg.compute_lambda_returns(torch.ones(6, 1), next_values, dones & terminated, lambdas, 0.5)
    assert returns.flatten().tolist() == expected * 2


@pytest.mark.parametrize(("slope", "expected"), [(-1, 0), (0, 0), (0.1, 0.3), (1, 1)])
def test_the_regression_weight(slope, expected):
    scan_weight = vg.ScanWeight()
    predicted, noise = torch.tensor([[1.0, -1, 1, -1], [1, 1, -1, -1]])  # uncorrelated
    assert [scan_weight(predicted, 5 + slope * predicted + noise) for _ in range(3)] == pytest.approx(
        [expected] * 3, abs=1e-6
    )


def test_a_bias_that_synchronous_envs_share_does_not_change_the_weight():
    """Within each step the slope is 0.2. Between the steps the predictions fall as Q's bias rises."""
    deviations, bias = torch.tensor([[1.0, -1], [1, -1]]), torch.tensor([[5.0], [-5]])
    predicted, errors = deviations - 0.2 * bias, 0.2 * deviations + bias
    assert vg.ScanWeight()(predicted, errors) == 0
    assert vg.ScanWeight()(predicted, errors, is_synchronous=True) == pytest.approx(3 * 0.2 / 2)  # mean(predicted²) = 2


def test_one_exploded_scan_does_not_fix_the_weight_at_zero():
    scan_weight, (predicted, noise) = vg.ScanWeight(), torch.tensor([[1.0, -1, 1, -1], [1, 1, -1, -1]])
    assert scan_weight(1e6 * predicted, noise) == 0
    assert [scan_weight(predicted, predicted + noise) for _ in range(3)][-1] == 1


def test_a_histograms_mean_is_its_value():
    edges, values = torch.linspace(-1.3, 1.3, 52), torch.tensor([-1.0, -0.013, 0.4, 1.0])
    histograms = vg.compute_histograms(values, edges)
    torch.testing.assert_close(histograms @ (edges[1:] + edges[:-1]) / 2, values, atol=1e-4, rtol=0)
    assert vg.compute_histograms(torch.tensor([-50.0, 50.0]), edges).sum(-1).tolist() == pytest.approx([1, 1])


def test_the_bins_widen_at_once_and_narrow_slowly():
    critics = vg.Critics(build_spaces(), vg.Args())
    critics.update_edges(torch.tensor([-100.0, 0.0]))
    assert critics.edges[[0, -1]].tolist() == pytest.approx([-110, 10])
    critics.update_edges(torch.tensor([-10.0, 0.0]))
    assert critics.edges[[0, -1]].tolist() == pytest.approx([0.95 * -110 + 0.05 * -11, 0.95 * 10 + 0.05 * 1])


@pytest.mark.parametrize("value", [0.0, -3.0, 1e6])
def test_constant_targets_keep_the_bins_apart(value):
    critics, targets = vg.Critics(build_spaces(), vg.Args()), torch.full((2,), value)
    for _ in range(500):
        critics.update_edges(targets)
    assert vg.compute_histograms(targets, critics.edges).sum(-1).tolist() == pytest.approx([1, 1])


def build_schedule(max_episode_steps=None, gamma=None):
    return vg.Schedule(SimpleNamespace(max_episode_steps=max_episode_steps, action_size=4), gamma)


@pytest.mark.parametrize(
    ("max_episode_steps", "gamma", "expected"),
    [
        (None, None, 149 / 150),
        (1000, None, 149 / 150),
        (100, None, 0.975),
        (10, None, 0.95),
        (10, 1.0, 1.0),
        (10, 0.0, 0.0),
    ],
)
def test_the_default_discount_follows_a_short_time_limit(max_episode_steps, gamma, expected):
    assert build_schedule(max_episode_steps, gamma).gamma == pytest.approx(expected)


@pytest.mark.parametrize(
    ("terminated", "episode_count", "expected"),
    [(True, 0, (0.9, 1)), (False, 30, (0.95, 0.5)), (False, 75, (0.775, 0.75)), (False, 500, (0.6, 1))],
)
def test_with_no_terminations_the_trace_starts_long_and_the_step_short(terminated, episode_count, expected):
    schedule, batch = build_schedule(max_episode_steps=50), SimpleNamespace(terminated=torch.tensor([terminated]))
    schedule.step_count += 50 * episode_count
    assert schedule.select_td_lambda_and_step_scale(batch) == pytest.approx(expected)


@pytest.mark.parametrize(("cost_weight", "expected_std"), [(0, 0.5), (0.5, 0.5), (4, 0.25), (1000, 0.15)])
def test_the_noise_costs_no_more_than_the_spread_of_the_rewards(cost_weight, expected_std):
    """The reward is s − cost_weight · |a|² with s = ±1, so the spread is 1 and the cost is cost_weight · 4σ²."""
    model = SimpleNamespace(step=lambda obs, actions: (obs, obs - cost_weight * actions.square().sum(-1)))
    schedule = build_schedule()
    schedule.update_noise_factor(model, lambda obs: torch.zeros(len(obs), 4), torch.tensor([-1.0, 1.0]).repeat(5000))
    assert schedule.select_initial_std(torch.tensor(0.0)) == pytest.approx(expected_std, rel=0.03)


def test_the_replay_buffer_is_bounded_and_gives_the_latest_rollout_first():
    buffer = vg.ReplayBuffer(4, 3, build_spaces())
    for index in range(5):
        obs, dones = torch.full((3, 2, 1), 1e9 + index, dtype=torch.float64), torch.zeros(3, 2, dtype=torch.bool)
        buffer.add(vg.Rollout(obs, obs, obs + 0.5, dones + index, dones, ~dones))
        batch = buffer.sample(2, 300, nn.Identity())
        assert torch.equal(batch.next_obs[:, :2], obs + 0.5)
        assert batch.rewards.unique().tolist() == list(range(max(0, index - 1), index + 1))
        assert batch.truncated.all()
        assert (buffer.sample_obs(50) - 1e9).unique().tolist() == batch.rewards.unique().tolist()
    assert buffer.sequences.shape == (3, 4, 6)


def test_the_scan_learns_a_delayed_reward_and_earns_its_weight():
    """The first policy's return is −0.63."""
    flags = "--env-id DelayedRewardLine-v0 --env-kwargs length=12 memory=3 --num-steps 24 --total-timesteps 2304"
    assert run_main("vg_ppo_continuous", f"{flags} --model-steps 4 --critic-steps 8 --run-dir run") is None
    assert read_final_return() > -0.15
    assert [row["vg/weight"] for row in read_rows("run")[1:4]] == [1, 1, 1]
