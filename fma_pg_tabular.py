"""Functional mirror ascent for policy gradients (FMA-PG), with exact gradients on small MDPs.

Each iteration computes the advantages A and the state occupancy d of the policy π_t, and then climbs a surrogate

    g(θ) = objective(π_θ) − divergence(π_θ, π_t) / η

for m steps, which need no new look at the MDP. With ratio = π_θ / π_t, and means over s ~ d and a ~ π_t:

    sMDPO   A · log ratio    KL(π_t ‖ π_θ)        TRPO   A · ratio            KL(π_t ‖ π_θ)
    MDPO    A · ratio        KL(π_θ ‖ π_t)        PPO    A · ratio, clipped   none

For a small enough η, the first two are lower bounds on the return J, so J never falls, whatever the policy's form.

Source: the talk "Target-based Surrogates for Efficient Sequential Decision-making" (Vaswani), which presents
"A general class of surrogate functions for stable and efficient reinforcement learning" (2022).

    python fma_pg_tabular.py --env-id CliffWorld --algorithm smdpo

Nothing is sampled, so there is no critic and no torch. sppo_continuous.py has the sampled forms.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

import envs

if not hasattr(envs, "RunError"):
    raise ImportError(f"`import envs` loaded {envs.__file__ or envs.__path__}, not this project's envs.py")


@dataclass
class Args:
    """FMA-PG with exact gradients. A size that is left out takes a default for the method."""

    env_id: str = "CliffWorld"  # CliffWorld, DeepSeaTreasure, or a Gymnasium toy-text task such as FrozenLake-v1
    env_kwargs: envs.EnvKwargs = field(default_factory=dict)  # arguments for a Gymnasium task's constructor
    seed: envs.Index = 1  # it draws a linear policy's features; nothing else is random
    run_dir: str | None = None  # the run directory; by default a new one under runs/
    track: bool = False  # also log to wandb

    algorithm: Literal["smdpo", "mdpo", "trpo", "ppo"] = "smdpo"  # the objective and the divergence
    inner_loop: Literal["closed-form", "fixed", "armijo", "constrained"] | None = None  # fixed; for trpo, constrained
    mirror_map: Literal["entropy", "euclidean"] = "entropy"  # for smdpo and mdpo: a KL, or a squared distance
    policy: Literal["tabular", "linear"] = "tabular"  # logits for each state, or linear in random features of it
    num_iterations: envs.Size = 2000  # T
    gamma: Annotated[float, envs.Limits(0, 0.999999)] = 0.9  # the discount γ
    inner_steps: envs.Count | None = None  # m: steps on each surrogate
    eta: envs.Positive | None = None  # η: the size of the step on the policy
    step_size: envs.Positive | None = None  # α: the size of a fixed step on θ, or the first trial of Armijo's
    delta: envs.Positive | None = None  # δ: the constrained loop's limit on the KL
    shrink: Annotated[float, envs.Limits(1e-6, 0.99)] | None = None  # the factor of a line search
    clip_coef: envs.Positive | None = None  # PPO's ε
    num_features: Annotated[int, envs.Limits(1, 256)] | None = None  # features of a linear policy
    scale_defaults: bool = True  # if neither η nor α is given, scale their defaults to the range of the rewards

    def __post_init__(self) -> None:
        if self.loop == "closed-form" and (self.algorithm in ("trpo", "ppo") or self.policy == "linear"):
            raise envs.RunError("--inner-loop closed-form needs --algorithm smdpo or mdpo, and --policy tabular")
        if self.loop == "constrained" and (self.algorithm == "ppo" or self.mirror_map == "euclidean"):
            raise envs.RunError("--inner-loop constrained needs a KL, unlike --algorithm ppo or --mirror-map euclidean")
        if self.mirror_map == "euclidean" and self.algorithm in ("trpo", "ppo"):
            raise envs.RunError(f"--algorithm {self.algorithm} has no --mirror-map; smdpo and mdpo do")
        for name in "inner_steps", "eta", "step_size", "delta", "shrink", "clip_coef", "num_features":
            if getattr(self, name) is not None and name not in self.get_sizes():
                method = f"--algorithm {self.algorithm} --inner-loop {self.loop} --policy {self.policy}"
                raise envs.RunError(f"{envs.format_flag(name)} has no effect with {method}")

    @property
    def loop(self) -> str:
        return self.inner_loop or ("constrained" if self.algorithm == "trpo" else "fixed")

    def get_sizes(self, reward_range: float = 101) -> dict[str, Any]:
        """The sizes that this combination uses. The defaults are for CliffWorld, whose rewards have a range of 101."""
        regulariser = {"clip_coef": 0.1} if self.algorithm == "ppo" else {"eta": 2**-5}
        loops: dict[str, dict[str, Any]] = {
            "closed-form": {"eta": 2**-4 if self.algorithm == "smdpo" else 2**-3},
            "fixed": {"inner_steps": 100, "step_size": 8 if self.algorithm == "ppo" else 0.25, **regulariser},
            "armijo": {"inner_steps": 10, "step_size": 1, "shrink": 0.5, **regulariser},
            "constrained": {"inner_steps": 10, "delta": 2**-13, "shrink": 0.1},
        }
        defaults = loops[self.loop] | ({"num_features": 16} if self.policy == "linear" else {})
        if self.scale_defaults and reward_range and not (self.eta or self.step_size):
            defaults |= {name: defaults[name] * 101 / reward_range for name in defaults.keys() & {"eta", "step_size"}}
        return {name: getattr(self, name) or value for name, value in defaults.items()}


Array = np.ndarray
Term = Callable[[Array, Array], tuple[float, Array]]  # (log π, π) -> a value, and its slope in log π [states, actions]
MAX_STATES = 2000
MIN_IMPROVEMENT = 1e-14  # a line search stops when the predicted improvement is below this rounding error


class Mdp(NamedTuple):
    transitions: Array  # [states, actions, states]; a row sums to 1 less the probability of termination
    rewards: Array  # [states, actions]
    start: Array  # [states]


def build_grid_world(columns: int, moves: list[tuple[int, int]], start: int) -> Mdp:
    """Five rows with walls all round and no rewards. The state is 5 · column + row, and row 0 is at the bottom."""
    transitions = np.zeros((5 * columns, len(moves), 5 * columns))
    for column, row, action in np.ndindex(columns, 5, len(moves)):
        right, up = moves[action]
        transitions[5 * column + row, action, 5 * np.clip(column + right, 0, columns - 1) + np.clip(row + up, 0, 4)] = 1
    return Mdp(transitions, np.zeros(transitions.shape[:2]), np.eye(5 * columns)[start])


def build_cliff_world() -> Mdp:
    """The start (0) and the goal (4) are at the two ends of a cliff (1 to 3)."""
    mdp = build_grid_world(4, [(0, -1), (0, 1), (-1, 0), (1, 0)], start=0)
    mdp.transitions[1:4], mdp.rewards[1:4] = mdp.start, -100
    mdp.transitions[4], mdp.rewards[4] = 0, 1
    return mdp


def build_deep_sea_treasure() -> Mdp:
    """The diver sinks a row each step, and finds the treasure only by going right every time."""
    mdp = build_grid_world(5, [(-1, -1), (1, -1)], start=4)
    mdp.rewards[:] = -0.002
    mdp.rewards[[16, 21], 1] = 1
    mdp.transitions[::5] = mdp.rewards[::5] = 0
    return mdp


def make_mdp(env_id: str, kwargs: dict[str, Any]) -> Mdp:
    if build_mdp := {"CliffWorld": build_cliff_world, "DeepSeaTreasure": build_deep_sea_treasure}.get(env_id):
        if kwargs:
            raise envs.RunError(f"{env_id} takes no --env-kwargs")
        return build_mdp()
    task: Any = envs.make(env_id, kwargs).unwrapped
    if not hasattr(task, "P") or not hasattr(task, "initial_state_distrib") or getattr(task, "fickle_passenger", False):
        raise envs.RunError(f"{env_id} does not list its transitions: try CliffWorld, DeepSeaTreasure or FrozenLake-v1")
    if (size := len(task.P)) > MAX_STATES:
        raise envs.RunError(f"{env_id} has {size} states; the limit is {MAX_STATES}")
    mdp = Mdp(np.zeros((size, len(task.P[0]), size)), np.zeros((size, len(task.P[0]))), task.initial_state_distrib)
    for state, action in np.ndindex(mdp.rewards.shape):
        for probability, next_state, reward, terminated in task.P[state][action]:
            mdp.transitions[state, action, next_state] += probability * (not terminated)
            mdp.rewards[state, action] += probability * reward
    return mdp


def evaluate_policy(mdp: Mdp, policy: Array, gamma: float) -> tuple[float, Array, Array]:
    """The return J, the advantages A [states, actions] and the normalised discounted occupancy d [states, 1].

    V = (I − γ P_π)⁻¹ r_π        A = r + γ P V − V        d = (1 − γ) start (I − γ P_π)⁻¹
    """
    system = np.eye(len(policy)) - gamma * (policy[:, None] @ mdp.transitions)[:, 0]
    values = np.linalg.solve(system, (policy * mdp.rewards).sum(1))
    occupancy = (1 - gamma) * np.linalg.solve(system.T, mdp.start).clip(min=0)
    advantages = mdp.rewards + gamma * mdp.transitions @ values - values[:, None]
    return float(mdp.start @ values), advantages, occupancy[:, None]


def compute_log_softmax(logits: Array) -> Array:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def make_terms(
    algorithm: str, mirror_map: str, old_log_probs: Array, advantages: Array, d: Array, epsilon: float
) -> tuple[Term, Term]:
    """The objective and the divergence around π_t = exp(`old_log_probs`). Both are 0 at π_t."""
    old = np.exp(old_log_probs)
    occupancy, weighted_advantages = d * old, d * advantages
    weighted = old * weighted_advantages

    def compute_log_ratio(log: Array, policy: Array) -> tuple[float, Array]:
        return np.vdot(weighted, log - old_log_probs), weighted

    def compute_ratio(log: Array, policy: Array) -> tuple[float, Array]:
        slope = weighted_advantages * policy
        return slope.sum(), slope

    def compute_clipped_ratio(log: Array, policy: Array) -> tuple[float, Array]:
        unclipped, limit = weighted_advantages * policy, weighted + epsilon * np.abs(weighted)
        return np.minimum(unclipped, limit).sum(), unclipped * (unclipped < limit)

    def compute_forward_kl(log: Array, policy: Array) -> tuple[float, Array]:
        return np.vdot(occupancy, old_log_probs - log), -occupancy

    def compute_reverse_kl(log: Array, policy: Array) -> tuple[float, Array]:
        terms = d * policy * (log - old_log_probs)
        return terms.sum(), terms  # the slope's other part, d · π, is one that the softmax cancels

    def compute_prob_distance(log: Array, policy: Array) -> tuple[float, Array]:
        weighted_change = d * (policy - old)
        return np.vdot(weighted_change, policy - old) / 2, weighted_change * policy

    def compute_logit_distance(log: Array, policy: Array) -> tuple[float, Array]:
        change = log - old_log_probs
        change = change - change.mean(1, keepdims=True)  # a shift of all a state's logits changes nothing
        return np.vdot(d * change, change) / 2, d * change

    objective = {"smdpo": compute_log_ratio, "ppo": compute_clipped_ratio}.get(algorithm, compute_ratio)
    if mirror_map == "euclidean":
        return objective, compute_logit_distance if algorithm == "smdpo" else compute_prob_distance
    return objective, compute_reverse_kl if algorithm == "mdpo" else compute_forward_kl


class Surrogate(NamedTuple):
    """g(θ) = objective − divergence / η, for the logits `features` @ θ; with no features, θ is the logits."""

    objective: Term
    divergence: Term
    eta: float
    features: Array | None

    def __call__(self, theta: Array) -> tuple[float, Array, float]:
        """g, its gradient in θ, and the divergence."""
        log = compute_log_policy(theta, self.features)
        policy = np.exp(log)
        (objective, objective_gradient), (distance, distance_gradient) = (
            self.objective(log, policy),
            self.divergence(log, policy),
        )
        slope = objective_gradient - distance_gradient / self.eta
        gradient = slope - policy * slope.sum(1, keepdims=True)  # through the softmax
        return (
            objective - distance / self.eta,
            gradient if self.features is None else self.features.T @ gradient,
            distance,
        )


def compute_log_policy(theta: Array, features: Array | None) -> Array:
    return compute_log_softmax(theta if features is None else features @ theta)


def solve_closed_form(algorithm: str, mirror_map: str, old_log_probs: Array, advantages: Array, eta: float) -> Array:
    """The logits that maximise the surrogate, for a tabular policy.

    sMDPO: π ∝ π_t max(1 + η A, 0)        MDPO: π ∝ π_t exp(η A), which is the natural policy gradient
    Euclidean sMDPO: z = z_t + η π_t A        Euclidean MDPO: π = the projection of π_t + η A onto the simplex
    """
    if mirror_map == "entropy":
        return old_log_probs + (
            np.log(np.maximum(1 + eta * advantages, 1e-8)) if algorithm == "smdpo" else eta * advantages
        )
    if algorithm == "smdpo":
        return old_log_probs + eta * np.exp(old_log_probs) * advantages
    point = np.exp(old_log_probs) + eta * advantages
    thresholds = (-np.sort(-point).cumsum(1) - 1) / np.arange(1, point.shape[1] + 1)
    return np.log(np.maximum(point - thresholds.max(1, keepdims=True), 1e-300))


def ascend_fixed(surrogate: Surrogate, theta: Array, m: int, alpha: float) -> Array:
    """The inner loop of Algorithm 1: θ ← θ + α ∇g(θ), m times."""
    for _ in range(m):
        theta = theta + alpha * surrogate(theta)[1]
    return theta


def ascend_armijo(surrogate: Surrogate, theta: Array, m: int, alpha: float, shrink: float) -> Array:
    """Each step tries twice the last α, and shrinks it until the whole surrogate rises by α ‖∇g‖² / 2."""
    value, gradient, _ = surrogate(theta)
    for _ in range(m):
        slope = np.vdot(gradient, gradient)
        while alpha * slope > MIN_IMPROVEMENT:
            if (trial := surrogate(theta + alpha * gradient))[0] > value + alpha * slope / 2:
                break
            alpha *= shrink
        else:
            return theta
        theta, alpha = theta + alpha * gradient, 2 * alpha
        value, gradient, _ = trial
    return theta


def compute_natural_gradient(gradient: Array, policy: Array, d: Array, features: Array | None) -> Array:
    """H⁺ ∇, where the KL's Hessian H has the block d(s) (diag π − π πᵀ) for the logits of each state."""
    if features is None:  # each block's solution is ∇ / (d π), up to a shift that changes nothing
        return np.divide(gradient, d * policy, out=np.zeros_like(gradient), where=d * policy > 1e-15)
    blocks = (d * policy)[:, :, None] * (np.eye(policy.shape[1]) - policy[:, None])
    hessian = np.einsum("si,sab,sj->iajb", features, blocks, features, optimize=True).reshape(gradient.size, -1)
    return (np.linalg.pinv(hessian, rcond=1e-10, hermitian=True) @ gradient.ravel()).reshape(gradient.shape)


def ascend_constrained(surrogate: Surrogate, theta: Array, d: Array, m: int, delta: float, shrink: float) -> Array:
    """TRPO's loop: along the natural gradient s, try the step √(2δ / sᵀHs), and shrink it until the objective rises
    with the KL still within δ. Here η is infinite, so the surrogate is the objective alone."""
    value, gradient, _ = surrogate(theta)
    for _ in range(m):
        direction = compute_natural_gradient(
            gradient, np.exp(compute_log_policy(theta, surrogate.features)), d, surrogate.features
        )
        slope = np.vdot(direction, gradient)  # sᵀHs, since Hs = ∇
        step = math.sqrt(2 * delta / slope) if slope > 0 else 0.0
        while step * slope > MIN_IMPROVEMENT:
            if (trial := surrogate(theta + step * direction))[0] > value and trial[2] <= delta:
                break
            step *= shrink
        else:
            return theta
        theta = theta + step * direction
        value, gradient, _ = trial
    return theta


def update_policy(theta: Array, features: Array | None, advantages: Array, d: Array, args: Args, sizes: dict) -> Array:
    old_log_probs = compute_log_policy(theta, features)
    if args.loop == "closed-form":
        return solve_closed_form(args.algorithm, args.mirror_map, old_log_probs, advantages, sizes["eta"])
    terms = make_terms(args.algorithm, args.mirror_map, old_log_probs, advantages, d, sizes.get("clip_coef", 0))
    surrogate = Surrogate(*terms, sizes.get("eta", math.inf), features)
    if args.loop == "fixed":
        return ascend_fixed(surrogate, theta, sizes["inner_steps"], sizes["step_size"])
    if args.loop == "armijo":
        return ascend_armijo(surrogate, theta, sizes["inner_steps"], sizes["step_size"], sizes["shrink"])
    return ascend_constrained(surrogate, theta, d, sizes["inner_steps"], sizes["delta"], sizes["shrink"])


def iterate_policies(mdp: Mdp, args: Args) -> Iterator[tuple[float, Array]]:
    """Algorithm 1. Yields J and the policy [states, actions], at the start and after each iteration."""
    (num_states, num_actions), sizes = mdp.rewards.shape, args.get_sizes(float(np.ptp(mdp.rewards)))
    size = sizes.get("num_features")
    features = np.random.default_rng(args.seed).normal(0, size**-0.5, (num_states, size)) if size else None
    theta = np.zeros((size or num_states, num_actions))
    while True:
        policy = np.exp(compute_log_policy(theta, features))
        exact_return, advantages, d = evaluate_policy(mdp, policy, args.gamma)
        yield exact_return, policy
        with np.errstate(all="ignore"):  # a step that overflows is reported by the J that follows it
            theta = update_policy(theta, features, advantages, d, args, sizes)


def train(args: Args, callback: envs.Callback | None = None) -> Array:
    """Returns the last policy. Nothing is sampled, so there is no checkpoint: a resumed run recomputes its start."""
    with envs.Run(__file__, args, callback) as run:
        policies = iterate_policies(make_mdp(args.env_id, args.env_kwargs), args)
        exact_return, policy = next(policies)
        for _ in run.iterate({}, {}, args.num_iterations):
            exact_return, policy = next(policies)
            run.log({"charts/episodic_return": exact_return})
        run.finish(exact_return)
    return policy


def main() -> None:
    envs.main(__file__, Args, train)


if __name__ == "__main__":
    main()
