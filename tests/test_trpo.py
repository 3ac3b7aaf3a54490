import pytest
import torch
from helpers import (
    build_spaces,
    read_final_return,
    run_main,
)
from torch.distributions import Normal, kl_divergence

import trpo_continuous as trpo


def test_the_kl_equals_torchs():
    old_mean, old_log_std, mean, log_std = torch.randn(4, 5, 3)
    expected = kl_divergence(Normal(old_mean, old_log_std.exp()), Normal(mean, log_std.exp())).sum(-1).mean()
    torch.testing.assert_close(trpo.compute_gaussian_kl(old_mean, old_log_std, mean, log_std), expected)


def test_the_fisher_product_and_its_inverse_equal_the_explicit_hessians(float64_default):
    obs, theta, vector = torch.randn(20, 3), torch.randn(8, requires_grad=True), torch.randn(8)

    def get_policy(x):
        return (obs @ x[:6].view(3, 2)).tanh(), x[6:]

    def compute_kl(x):
        return trpo.compute_gaussian_kl(*get_policy(theta.detach()), *get_policy(x))

    hessian = torch.autograd.functional.hessian(compute_kl, theta) + 0.1 * torch.eye(8)
    product = trpo.build_fisher_product(compute_kl(theta), [theta], damping=0.1)
    torch.testing.assert_close(product(vector), hessian @ vector)
    solution = trpo.solve_conjugate_gradients(product, vector, 20)
    torch.testing.assert_close(solution, torch.linalg.solve(hessian, vector), atol=1e-5, rtol=0)


@pytest.mark.parametrize("max_kl", [1e-4, 0.01, 0.5, 20])
def test_each_accepted_step_raises_the_objective_within_the_kl_limit(max_kl):
    args = trpo.Args(norm_obs=False)
    agent = trpo.Agent(build_spaces(4, 2), args)
    for _ in range(5):
        with torch.no_grad():
            actions = agent.sample_actions(obs := torch.randn(200, 4))
            mean, log_std = agent.get_policy(obs)
            old, advantages = Normal(mean, log_std.exp()), -(actions - obs[:, :2] / 4).square().sum(-1)
            advantages = (advantages - advantages.mean()) / advantages.std()
            batch = trpo.Batch(obs, actions, agent.get_log_prob(obs, actions), advantages, advantages)
        metrics = trpo.update_policy(agent, [agent.log_std, *agent.actor.parameters()], batch, max_kl, args)
        new = Normal(agent.actor(obs), agent.log_std.exp())
        kl = kl_divergence(old, new).sum(-1).mean()
        assert kl <= max_kl * 1.001
        assert (kl > 0) == (metrics["losses/step_fraction"] > 0)
        assert ((new.log_prob(actions) - old.log_prob(actions)).sum(-1).exp() * advantages).mean() >= -1e-6
        assert max_kl > 0.01 or kl > max_kl / 3


def test_it_learns():
    """The first policy's return is −10."""
    flags = "--env-id toy_envs:DictObs-v0 --num-envs 8 --num-steps 10 --total-timesteps 2400 --run-dir run"
    assert run_main("trpo_continuous", flags) is None
    assert read_final_return() > -2
