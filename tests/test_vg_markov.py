import pytest
import torch
from helpers import (
    read_rows,
    run_main,
)

import envs
import vg_markov as markov


def build_problem(env_id, num_envs, num_steps):
    env = envs.VectorEnv(env_id, {}, num_envs)
    env.reset(0)
    policy = markov.TablePolicy(env.spaces, torch.tensor(env.task.observations))
    exact = markov.MarkovModel(*env.task.rewards.shape)
    exact.add_task(env.task)
    return policy, exact, lambda: markov.collect_trajectories(policy, env, num_steps)


def test_the_mazes_value_gradient_is_unbiased():
    """Only each env's first episode counts here, so that every episode begins in the start state."""
    policy, model, collect = build_problem("DecisionMaze-v0", 150, 100)
    policy.logits.data.normal_(std=0.3)
    policy.logits.data[:, [1, 3, 5]] += 1.5  # right, down and +1, so that episodes are short and vary in length
    paths, probs = collect(), markov.compute_joint_probs(policy.logits, [4, 2])
    in_first_episode = (paths.dones.cumsum(0) - paths.dones.long() == 0)[..., None, None]
    objective = markov.compute_model_return(probs.where(in_first_episode, probs.detach()), paths, model(), 0.9).mean()
    exact, estimate = (
        torch.autograd.grad(x, policy.logits, retain_graph=True)[0].flatten()
        for x in (markov.compute_exact_values(probs, model(), 0.9)[0], objective)
    )
    assert torch.cosine_similarity(exact, estimate, 0) > 0.99
    assert estimate.norm() / exact.norm() == pytest.approx(1, abs=0.05)


def test_discounts_restart_with_each_episode():
    dones = torch.tensor([[False], [True], [False], [False], [True]])
    assert markov.compute_discounts(dones, 0.5).flatten().tolist() == [1, 0.5, 1, 0.5, 0.25]


def test_both_estimators_average_to_the_exact_gradient():
    policy, model, collect = build_problem("DecisionCorridor-v0", 2000, 10)
    policy.logits.data.normal_(std=0.5)
    probs = markov.compute_joint_probs(policy.logits, [2])
    paths, tables = collect(), probs.expand(10, 2000, -1, -1)
    value = markov.compute_exact_values(probs, model(), 0.9)[0]
    assert value.item() == pytest.approx(0.9**9 * (2 * probs[0, 1].item() - 1), abs=1e-6)
    by_model = markov.compute_model_return(tables, paths, model(), 0.9)
    torch.testing.assert_close(by_model, 0.9**9 * paths.rewards[-1])  # the graph has the observed values
    exact, reparameterised, log_trick = (
        torch.autograd.grad(objective.mean(), policy.logits, retain_graph=True)[0]
        for objective in (value, by_model, markov.compute_log_trick_return(tables, paths, 0.9))
    )
    torch.testing.assert_close(reparameterised, exact, atol=1e-5, rtol=0)
    torch.testing.assert_close(log_trick, exact, atol=0.015, rtol=0)


def test_the_learned_matrices_are_exact_where_visited():
    _, exact, collect = build_problem("DecisionMaze-v0", 16, 200)
    learned = markov.MarkovModel(*exact.visit_counts.shape)
    learned.add(*collect()[:5])
    visited = learned.visit_counts > 0
    assert visited.sum() > 300
    for ours, theirs in zip(learned(), exact(), strict=True):
        assert torch.equal(ours[visited], theirs[visited])


@pytest.mark.parametrize("flags", ["--model exact", "--model learned", "--estimator log-trick"])
def test_it_learns_the_corridor(flags):
    assert (
        run_main("vg_markov", f"--env-id DecisionCorridor-v0 --num-steps 20 --total-timesteps 8000 {flags} --run-dir a")
        is None
    )
    assert read_rows("a")[-2]["charts/episodic_return"] > 0.8
