import itertools

import numpy as np
import pytest
import tabular
from helpers import (
    assert_error_line,
    read_final_return,
    read_rows,
    run_main,
)
from hypothesis import given
from hypothesis import strategies as st

import fma_pg_tabular as fma

seeds, gammas = st.integers(0, 2**32), st.floats(0.3, 0.95)
TERMS = [(name, "entropy") for name in ("smdpo", "mdpo", "trpo", "ppo")] + [
    ("smdpo", "euclidean"),
    ("mdpo", "euclidean"),
]


def sample_mdp(seed):
    rng = np.random.default_rng(seed)
    states, actions = rng.integers(2, 7), rng.integers(2, 5)
    transitions = rng.dirichlet(np.full(states, 0.3), (states, actions))
    return fma.Mdp(transitions, rng.random((states, actions)), rng.dirichlet(np.ones(states))), rng


def compute_returns(mdp, count, **flags):
    return [value for value, _ in itertools.islice(fma.iterate_policies(mdp, fma.Args(**flags)), count + 1)]


def compute_optimum(mdp, gamma=0.9):
    values = np.zeros(len(mdp.start))
    for _ in range(400):
        values = (mdp.rewards + gamma * mdp.transitions @ values).max(1)
    return mdp.start @ values


def compute_safe_eta(algorithm, gamma, actions):
    return 1 - gamma if algorithm == "smdpo" else (1 - gamma) ** 3 / (2 * gamma * actions)


def test_the_tasks_have_their_known_values():
    assert compute_optimum(fma.build_cliff_world()) == pytest.approx(0.531441)
    assert compute_returns(fma.build_cliff_world(), 0) == pytest.approx([-112.121], abs=1e-3)
    assert compute_optimum(fma.build_deep_sea_treasure()) == pytest.approx(0.72358)
    assert compute_optimum(fma.make_mdp("FrozenLake-v1", {"is_slippery": False})) == pytest.approx(0.9**5)


@pytest.mark.parametrize(
    ("flags", "published"),
    [
        ("smdpo --inner-loop closed-form --eta 0.0625", 0.53136),
        ("mdpo --inner-loop closed-form --eta 0.125", 0.53144),
        ("smdpo --inner-steps 100 --eta 0.03125 --step-size 0.25", 0.52716),
        ("ppo --inner-steps 100 --clip-coef 0.1 --step-size 8", 0.43044),
        ("trpo --inner-steps 10 --delta 0.0001220703125 --shrink 0.1", 0.53144),
    ],
)
def test_the_authors_cliff_world_results(flags, published):
    assert run_main("fma_pg_tabular", f"--algorithm {flags} --run-dir run") is None
    assert read_rows("run")[-1] == {"global_step": 2000, "eval/episodic_return": pytest.approx(published, abs=1e-4)}


def test_mdpos_first_iteration_is_chaotic_at_the_authors_step_size():
    """At α = 1 the first inner loop multiplies rounding errors by about 1e20, and at α = 0.25 it does not."""
    for step_size, is_chaotic in (1, True), (0.25, False):
        settings = [fma.Args(algorithm="mdpo", step_size=step_size * (1 + k * 2**-50)) for k in range(20)]
        policies = [
            next(itertools.islice(fma.iterate_policies(fma.build_cliff_world(), x), 1, None))[1] for x in settings
        ]
        spread = np.ptp(policies, axis=0).max()
        assert spread > 0.5 if is_chaotic else spread < 1e-9


@pytest.mark.parametrize("algorithm", ["smdpo", "mdpo", "trpo", "ppo"])
def test_the_defaults_solve_frozen_lake(algorithm):
    mdp = fma.make_mdp("FrozenLake-v1", {})
    assert compute_returns(mdp, 200, algorithm=algorithm)[-1] == pytest.approx(compute_optimum(mdp), abs=1e-3)


def test_false_in_any_case_is_false():
    flags = "--env-id FrozenLake-v1 --env-kwargs is_slippery=FALSE --algorithm mdpo --inner-loop closed-form"
    assert run_main("fma_pg_tabular", f"{flags} --run-dir run") is None
    assert read_final_return() == pytest.approx(0.9**5, abs=1e-4)


def test_mdpo_matches_60_digit_arithmetic_where_it_is_stable():
    steps = fma.iterate_policies(fma.build_cliff_world(), fma.Args(algorithm="mdpo", step_size=0.25))
    _, (_, policy) = itertools.islice(steps, 2)
    assert policy == pytest.approx(np.exp(fma.compute_log_softmax(tabular.first_mdpo_logits(60, "0.25"))), abs=1e-10)


def test_the_authors_mdpo_result_holds_rounding_error_too():
    assert tabular.first_mdpo_logits(60) == pytest.approx(tabular.first_mdpo_logits(120), abs=1e-12)
    assert tabular.exact_mdpo_return(60) == pytest.approx(0.52963, abs=1e-5)  # as mpmath gives; they report 0.52995


@given(seeds, gammas, st.sampled_from(["smdpo", "mdpo"]), st.booleans(), st.sampled_from([0.01, 0.3, 3]))
def test_the_surrogate_is_a_lower_bound(seed, gamma, algorithm, linear, distance):
    mdp, rng = sample_mdp(seed)
    states, actions = mdp.rewards.shape
    features = rng.normal(size=(states, 2)) if linear else None
    theta = rng.normal(size=(2 if linear else states, actions))
    old_log = fma.compute_log_policy(theta, features)
    before, advantages, d = fma.evaluate_policy(mdp, np.exp(old_log), gamma)
    terms = fma.make_terms(algorithm, "entropy", old_log, advantages, d, 0)
    surrogate = fma.Surrogate(*terms, compute_safe_eta(algorithm, gamma, actions), features)
    for direction in [*rng.normal(size=(5, *theta.shape)), surrogate(theta)[1]]:
        moved = theta + distance * direction
        after = fma.evaluate_policy(mdp, np.exp(fma.compute_log_policy(moved, features)), gamma)[0]
        assert after >= before + surrogate(moved)[0] / (1 - gamma) - 1e-10  # d is normalised, hence the 1 − γ


@given(seeds, gammas, st.sampled_from(["smdpo", "mdpo"]), st.sampled_from(["tabular", "linear"]), st.integers(1, 40))
def test_the_return_never_falls(seed, gamma, algorithm, policy, m):
    mdp, _ = sample_mdp(seed)
    flags = {"algorithm": algorithm, "gamma": gamma, "eta": compute_safe_eta(algorithm, gamma, mdp.rewards.shape[1])}
    size = 2 if policy == "linear" else None
    curve = compute_returns(
        mdp, 10, **flags, policy=policy, num_features=size, inner_loop="armijo", inner_steps=m, seed=seed
    )
    assert np.diff(curve).min() >= -1e-12
    assert curve[-1] > curve[0]
    assert np.diff(compute_returns(mdp, 10, **flags, inner_loop="closed-form")).min() >= -1e-12


def differentiate(function, point):
    steps = 1e-6 * np.eye(point.size).reshape(-1, *point.shape)
    return np.reshape([(function(point + step) - function(point - step)) / 2e-6 for step in steps], point.shape)


@given(seeds)
def test_closed_form_mdpo_is_the_natural_policy_gradient(seed):
    mdp, rng = sample_mdp(seed)
    old_log = fma.compute_log_softmax(rng.normal(size=mdp.rewards.shape))
    policy = np.exp(old_log)
    _, advantages, d = fma.evaluate_policy(mdp, policy, 0.9)
    gradient = differentiate(
        lambda theta: fma.evaluate_policy(mdp, np.exp(fma.compute_log_softmax(theta)), 0.9)[0], old_log
    )
    scores = np.array(
        [
            differentiate(lambda theta, i=i: fma.compute_log_softmax(theta)[i], old_log).ravel()
            for i in np.ndindex(policy.shape)
        ]
    )
    fisher = scores.T @ ((d * policy).reshape(-1, 1) * scores)
    natural = (np.linalg.pinv(fisher, rcond=1e-9) @ gradient.ravel()).reshape(policy.shape)
    expected = fma.compute_log_softmax(old_log + 0.5 * (1 - 0.9) * natural)
    np.testing.assert_allclose(
        fma.compute_log_softmax(fma.solve_closed_form("mdpo", "entropy", old_log, advantages, 0.5)), expected, atol=1e-4
    )
    for features in None, np.eye(len(policy)):
        ours = fma.compute_natural_gradient(d * policy * advantages / (1 - 0.9), policy, d, features)
        np.testing.assert_allclose(fma.compute_log_softmax(ours), fma.compute_log_softmax(natural), atol=1e-3)


@pytest.mark.parametrize(("algorithm", "mirror_map"), TERMS)
def test_gradients_match_finite_differences(algorithm, mirror_map):
    mdp, rng = sample_mdp(3)
    features = rng.normal(size=(len(mdp.start), 3))
    old, theta = 0.3 * rng.normal(size=(2, 3, mdp.rewards.shape[1]))
    old_log = fma.compute_log_policy(old, features)
    terms = fma.make_terms(algorithm, mirror_map, old_log, *fma.evaluate_policy(mdp, np.exp(old_log), 0.9)[1:], 0.2)
    surrogate = fma.Surrogate(*terms, 0.7, features)
    np.testing.assert_allclose(surrogate(theta)[1], differentiate(lambda x: surrogate(x)[0], theta), atol=1e-8)
    assert surrogate(old)[0] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("mirror_map", ["entropy", "euclidean"])
@pytest.mark.parametrize("algorithm", ["smdpo", "mdpo"])
def test_a_long_inner_loop_reaches_the_closed_form(algorithm, mirror_map):
    flags = {"mdp": sample_mdp(5)[0], "count": 3, "algorithm": algorithm, "mirror_map": mirror_map, "eta": 0.1}
    expected = compute_returns(**flags, inner_loop="closed-form")
    assert compute_returns(**flags, inner_loop="armijo", inner_steps=3000) == pytest.approx(expected, abs=1e-5)


def test_the_simplex_projection_by_hand():
    logits = fma.solve_closed_form("mdpo", "euclidean", np.log([[0.5, 0.3, 0.2]]), np.array([[0.4, 0.0, -1.0]]), 1)
    np.testing.assert_allclose(np.exp(logits), [[0.8, 0.2, 0]], atol=1e-12)


@pytest.mark.parametrize("env_id", ["DeepSeaTreasure", "FrozenLake-v1", "Taxi"])
def test_it_reaches_the_optimum(env_id):
    mdp = fma.make_mdp(env_id, {})
    assert compute_returns(mdp, 30, algorithm="mdpo", inner_loop="closed-form", eta=1000)[-1] == pytest.approx(
        compute_optimum(mdp), abs=1e-3
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--algorithm ppo --inner-loop closed-form", "closed-form"),
        ("--policy linear --inner-loop closed-form", "--policy tabular"),
        ("--algorithm ppo --inner-loop constrained", "needs a KL"),
        ("--algorithm trpo --inner-loop fixed --mirror-map euclidean", "--mirror-map"),
        ("--algorithm ppo --eta 0.1", "--eta"),
        ("--num-features 4", "--num-features"),
        ("--gamma 1", "--gamma"),
        ("--env-id CartPole-v1", "transitions"),
        ("--env-kwargs a=1", "--env-kwargs"),
    ],
)
def test_a_combination_with_no_meaning_is_refused(flags, cause):
    assert_error_line(run_main("fma_pg_tabular", flags), cause)
