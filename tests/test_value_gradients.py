"""The thesis's scan, SVG's graph, and each against the other."""

import pytest
import torch
import toy_envs  # noqa: F401
from helpers import (
    build_spaces,
    read_final_return,
    read_rows,
    run_main,
    run_small,
)
from torch import nn
from torch.distributions import Normal

import envs
import svg_continuous as svg
import vg_ppo_thesis as vg


def build_problem(kind):
    """Networks with random float64 weights, and 11 steps of Hopper with both kinds of episode end."""
    env = envs.VectorEnv("Hopper-v4", {"max_episode_steps": 7, "healthy_angle_range": [-0.02, 0.02]}, 6)
    env.reset(0)
    agent = vg.Agent(env.spaces, vg.Args(norm_obs=False))
    dynamics, reward_model = vg.Dynamics(env.spaces, nn.Identity(), kind, 11), vg.RewardTerminationModel(env.spaces, 11)
    rollout = vg.collect_rollout(agent, env, 11)
    assert rollout.terminated[:-1].any()
    assert (rollout.truncated & ~rollout.terminated)[:-1].any()
    reward_model.statistics.update(rollout.rewards)
    for network in agent, dynamics, reward_model:
        for parameter in network.double().parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return agent, dynamics, reward_model, vg.Rollout(*(x.double() if x.is_floating_point() else x for x in rollout))


@pytest.mark.parametrize("policy_path", [False, True])
@pytest.mark.parametrize(("lam", "chunk"), [(1, 11), (0.75, 4), (0.5, 50), (1, 1)])
@pytest.mark.parametrize("kind", ["stiefel", "stiefel-residual", "mlp"])
def test_the_scan_equals_autograd_through_svgs_graph(kind, lam, chunk, policy_path):
    agent, dynamics, reward_model, rollout = build_problem(kind)
    args = vg.Args(model=kind, gae_lambda=lam, chunk_length=chunk, policy_path=policy_path, max_growth=1e9, gamma=0.875)
    actual = vg.compute_action_gradients(agent, dynamics, lambda x, _: reward_model(*x), 1.0, rollout, args)

    offsets = torch.zeros_like(rollout.actions, requires_grad=True)  # added to each step's mean, to read ∂/∂a_t
    offset_iterator = iter(offsets)
    lambdas = vg.compute_lambdas(rollout.terminated | rollout.truncated, lam, chunk).double()

    def get_policy(states):
        return agent.actor(states if policy_path else states.detach()) + next(offset_iterator), agent.log_std

    graph = svg.unroll_graph(get_policy, dynamics, rollout[:3], lambdas)
    torch.testing.assert_close(graph, tuple(rollout[:3]))
    rewards = svg.add_termination_gradient(
        *reward_model(*graph), next_values := agent.critic(graph[2])[..., 0], args.gamma
    )
    returns = svg.compute_lambda_returns(rewards, next_values, rollout.terminated, lambdas, args.gamma)
    expected = [torch.autograd.grad(returns[t].sum(), offsets, retain_graph=True)[0][t] for t in range(11)]
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-12, rtol=1e-9)


@pytest.mark.parametrize(("terminated", "expected"), [(False, 0.1), (True, 1.0)])
def test_one_step_by_hand(terminated, expected):
    """s' = s + a, a = θs, r = −(s² + a²), V(s') = −s'², γ = 0.9, s = 1, θ = −0.5."""
    theta, zero, terminated = torch.tensor(-0.5, requires_grad=True), torch.zeros(1, 1), torch.tensor([[terminated]])
    s, a, next_s = transitions = tuple(torch.full((1, 1, 1), x, requires_grad=True) for x in (1.0, -0.5, 0.5))
    terms = vg.compute_one_step_terms(-(s**2 + a**2)[0], zero, -(next_s**2)[0], terminated, zero, 0.9)
    gradients = torch.autograd.grad(terms, transitions)
    g = vg.backpropagate_action_gradients(torch.add, None, [x.detach() for x in transitions], gradients, zero, 1)
    assert g.item() == pytest.approx(expected)
    s, a, next_s = svg.unroll_graph(lambda s: (theta * s, zero), torch.add, transitions, zero)
    svg.compute_lambda_returns(-(s**2 + a**2)[0], -(next_s**2)[0], terminated, zero, 0.9).backward()
    assert theta.grad.item() == pytest.approx(expected)


def test_the_termination_cost_by_hand():
    """With a termination probability of a / 10 and V = 20, a unit of action costs γ · 2."""
    action, zero = torch.ones(1, requires_grad=True), torch.zeros(1)
    vg.compute_one_step_terms(zero, action / 10, zero + 20, zero.bool(), zero, 0.5).backward()
    assert action.grad.item() == -1


@pytest.mark.parametrize(("max_growth", "expected"), [(None, [27, 9, 3, 1]), (1.5, [3.375, 2.25, 1.5, 1])])
def test_the_growth_limit(max_growth, expected):
    zeros, last = torch.zeros(4, 1, 1), torch.tensor([0.0, 0, 0, 1]).view(4, 1, 1)
    arguments = [zeros] * 3, (zeros, zeros, last), 1 - last[..., 0], 4, max_growth
    g = vg.backpropagate_action_gradients(lambda s, a: 3 * s + a, None, *arguments)
    assert g.flatten().tolist() == pytest.approx(expected)


def test_the_mask_stops_exactly_the_samples_that_ppo_clips():
    log_ratio = torch.tensor([0.5, 1, 2] * 2).log()
    actions, advantages = torch.zeros(6, 1, requires_grad=True), torch.tensor([1.0] * 3 + [-1.0] * 3)
    vg.compute_value_gradient_surrogate(actions, torch.ones(6, 1), log_ratio, advantages, 0.2).sum().backward()
    assert actions.grad.flatten().tolist() == pytest.approx([0.5, 1, 0, 0, 1, 2])


def test_standardizing_limits_outliers_and_scales_to_one():
    std, gradients = torch.tensor([0.5, 2.0]), torch.tensor([[2.0, 0]] * 99 + [[0, 50.5]])
    norms = (std * vg.standardize_gradients(gradients, std)).norm(dim=-1)
    assert norms.square().mean().item() == pytest.approx(1)
    assert (norms[-1] / norms[0]).item() == pytest.approx(10)


def test_weight_zero_is_ppo():
    shared = "--num-minibatches 8 --learning-rate 1e-3 --critic-learning-rate 1e-3 --init-log-std -0.5"
    assert run_small("vg_ppo_thesis", f"{shared} --vg-weight 0 --target-kl 0 --run-dir vg") is None
    assert run_small("ppo_continuous", f"{shared} --run-dir ppo") is None
    assert run_small("vg_ppo_thesis", f"{shared} --mix constant --run-dir pure") is None
    actual, expected, pure = (torch.load(f"{name}/checkpoint.pt")["agent"] for name in ("vg", "ppo", "pure"))
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)
    assert (pure["actor.0.weight"] - expected["actor.0.weight"]).abs().max() > 1e-3


def test_the_kl_limit_stops_the_policy_and_not_the_critic():
    flags = "--mix constant --update-epochs 30 --learning-rate 1e-2"
    for target_kl in 0, 0.01:
        assert run_small("vg_ppo_thesis", f"{flags} --target-kl {target_kl} --run-dir {target_kl}") is None
    assert read_rows("0.01")[0]["losses/approx_kl"] < 0.1 < read_rows("0")[0]["losses/approx_kl"]
    assert read_rows("0.01")[0]["losses/value_loss"] == pytest.approx(read_rows("0")[0]["losses/value_loss"])


@pytest.mark.parametrize(("mix", "weights"), [("constant", [0.8] * 4), ("linear", [0, 0.2, 0.4, 0.6])])
def test_the_thesiss_mixes(mix, weights):
    assert run_small("vg_ppo_thesis", f"--mix {mix} --vg-weight 0.8 --run-dir run") is None
    assert [row["vg/weight"] for row in read_rows("run")[:-1]] == pytest.approx(weights)


@pytest.mark.parametrize("script", ["vg_ppo_thesis", "svg_continuous"])
def test_the_model_sees_no_reset(script):
    flags = "--env-id toy_envs:Count3-v0 --num-envs 2 --num-steps 12 --total-timesteps 24 --run-dir run"
    assert run_main(script, flags) is None
    transitions = torch.load("run/checkpoint.pt")["replay_buffer"]["transitions"]
    assert (transitions[:, 2] - transitions[:, 0]).tolist() == [1] * 24


def test_the_replay_buffer_keeps_the_latest_transitions():
    buffer = vg.ReplayBuffer(5, build_spaces(), seed=0)
    for first in 1, 4, 7:
        column = torch.arange(first, first + 3.0).view(3, 1)
        buffer.add(vg.Rollout(column[..., None], column[..., None], column[..., None], column, column, column))
        assert next(buffer.sample(1, 200))[0].unique().tolist() == list(range(max(1, first - 2), first + 3))


@pytest.mark.parametrize("kind", ["stiefel", "stiefel-residual", "mlp", "gru"])
def test_the_model_loss_is_the_gaussian_likelihood(kind):
    dynamics, (states, actions, next_states) = svg.Dynamics(build_spaces(3, 3), None, kind, 3), torch.randn(3, 9, 3)
    dynamics.delta_statistics.update((next_states - states)[None])
    parameter = nn.init.normal_(dynamics.std_parameter)
    actual = torch.autograd.grad(dynamics.compute_loss(states, actions, next_states), parameter)[0][1]
    likelihood = Normal(dynamics(states, actions), dynamics.get_unit() * (0.1 + parameter[1].exp())).log_prob(
        next_states
    )
    torch.testing.assert_close(2 * actual, -torch.autograd.grad(likelihood.mean(), parameter)[0][1])


SHORT_LINE = "--env-id DelayedRewardLine-v0 --env-kwargs length=8 memory=3 --num-envs 8 --num-steps 8"
SHORT_LINE += " --model stiefel --core-learning-rate 1e-2 --model-steps 10 --total-timesteps 3200"
PURE = "--mix constant --vg-lambda 1 --num-minibatches 1"


@pytest.mark.parametrize(("script", "flags"), [("vg_ppo_thesis", PURE), ("svg_continuous", "--horizon inf")])
def test_value_gradients_alone_learn_a_delayed_reward(script, flags):
    """The first policy's return is −0.63."""
    assert run_main(script, f"{SHORT_LINE} {flags} --no-norm-obs --true-reward --run-dir run") is None
    assert read_final_return() > -0.2


def test_the_latent_model_learns_a_projected_task_and_does_not_collapse():
    flags = f"{SHORT_LINE} {PURE} --env-kwargs projection=100 --latent-size 16 --model-steps 20 --run-dir run"
    assert run_main("vg_ppo_thesis", flags) is None
    assert read_final_return() > -0.2
    states = vg.load_model("run").encode(torch.load("run/checkpoint.pt")["replay_buffer"]["transitions"][:, :100])
    assert torch.linalg.svdvals(states - states.mean(0))[10] / len(states) ** 0.5 > 0.05
