"""Value gradients through Markov matrices, for tasks with a few discrete states and actions.

Write the state as a one-hot vector s, and the state with its action as a one-hot vector x. The policy π and the task's
transitions P are then Markov matrices, and everything is linear:

    E[x_t] = s_t π        E[s_t+1] = x_t P        r_t = x_t · R

A sample x drawn from the probabilities p becomes x̃ = p + stop_gradient(x − p), which has the value of x and the
gradient of p. The return is now one differentiable graph. Its gradient says what the return would have been with each
other action, so it singles out the decisions that mattered. A product of Markov matrices is a Markov matrix, so nothing
explodes.

Paper: "Long-Horizon Value Gradient Methods on Stiefel Manifold" (Ok, 2022), section 4.1.

    python vg_markov.py --env-id DecisionMaze-v0

It is svg_continuous.py with tables in place of networks, and no critic. `--estimator log-trick` is REINFORCE.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import envs

if not hasattr(envs, "RunError"):
    raise ImportError(f"`import envs` loaded {envs.__file__ or envs.__path__}, not this project's envs.py")


@dataclass
class Args:
    """Value gradients through Markov matrices."""

    env_id: str = "DecisionMaze-v0"  # or DecisionCorridor-v0
    env_kwargs: envs.EnvKwargs = field(default_factory=dict)  # arguments for the env's constructor
    seed: envs.Index = 1  # the same seed gives the same run
    total_timesteps: envs.Timesteps = 100_000  # environment steps, rounded down to whole rollouts
    run_dir: str | None = None  # the run directory, where a run continues; by default a new one under runs/
    init_from: str | None = None  # start from the networks and statistics in this run directory
    track: bool = False  # also log to wandb
    log_info: list[str] = field(default_factory=list)  # keys of the env's info to log at the ends of episodes
    eval_episodes: envs.Count = 10  # episodes in an evaluation, which takes the most likely action
    eval_interval: envs.Index = 0  # also evaluate every so many iterations, and keep the best policy; 0 is never
    capture_video: bool = False  # record the first episode of the final evaluation

    estimator: Literal["value-gradient", "log-trick"] = "value-gradient"  # how the policy's gradient is estimated
    model: Literal["exact", "learned"] = "learned"  # the task's own matrices, or ones fitted to the rollouts
    num_envs: envs.Width = 8  # environments stepped side by side
    num_steps: envs.Size = 200  # steps of each environment in a rollout; rewards after it are not seen
    learning_rate: envs.Positive = 0.1  # Adam's step size for the logits
    gamma: envs.Fraction = 0.99  # the discount γ


class TablePolicy(nn.Module):
    """For each state, one softmax for each part of the action. `observations` [states, size] identifies the states."""

    observations: Tensor

    def __init__(self, spaces: envs.Spaces, observations: Tensor) -> None:
        super().__init__()
        self.spaces = spaces
        self.register_buffer("observations", observations)
        self.logits = nn.Parameter(torch.zeros(len(observations), sum(spaces.choices)))

    def find_states(self, obs: Tensor | np.ndarray) -> Tensor:
        return (torch.as_tensor(obs)[..., None, :] == self.observations).all(-1).byte().argmax(-1)

    def forward(self, raw_obs: Tensor) -> Tensor:
        """The env's most likely action."""
        return self.spaces.to_env_units(select_actions(self.logits[self.find_states(raw_obs)], self.spaces.choices))

    def act(self, obs: Any) -> np.ndarray:
        """The env's action for the env's observation, or for a batch of them."""
        return self.spaces.act(self, obs)


class Trajectories(NamedTuple):
    """Whole transitions, each field [num_steps, num_envs]. States and joint actions are given by their indices."""

    states: Tensor
    actions: Tensor
    next_states: Tensor
    rewards: Tensor
    terminated: Tensor
    dones: Tensor


class MarkovModel(nn.Module):
    """P [states, actions, states] and R [states, actions], as the averages of the transitions seen.

    That is the maximum-likelihood fit, to which the thesis's softmax matrix converges. A row of P sums to 1 less the
    probability of termination. A pair that was never tried counts as ending the episode with no reward.
    """

    visit_counts: Tensor
    transition_counts: Tensor
    reward_sums: Tensor

    def __init__(self, state_count: int, action_count: int) -> None:
        super().__init__()
        self.register_buffer("visit_counts", torch.zeros(state_count, action_count, dtype=torch.float64))
        self.register_buffer("transition_counts", self.visit_counts.new_zeros(state_count, action_count, state_count))
        self.register_buffer("reward_sums", torch.zeros_like(self.visit_counts))

    def add(self, states: Tensor, actions: Tensor, next_states: Tensor, rewards: Tensor, terminated: Tensor) -> None:
        """Every tensor has the same shape."""
        self.visit_counts.index_put_((states, actions), torch.ones_like(rewards).double(), accumulate=True)
        self.transition_counts.index_put_((states, actions, next_states), (~terminated).double(), accumulate=True)
        self.reward_sums.index_put_((states, actions), rewards.double(), accumulate=True)

    def add_task(self, task: envs.TableTask) -> None:
        """The task is deterministic, so one transition for each pair makes the model exact."""
        self.add(
            *map(torch.as_tensor, [*np.indices(task.rewards.shape), task.next_states, task.rewards, task.terminations])
        )

    def forward(self) -> tuple[Tensor, Tensor]:
        counts = self.visit_counts.clamp(min=1)
        return (self.transition_counts / counts[..., None]).float(), (self.reward_sums / counts).float()


def select_actions(logits: Tensor, choices: list[int], sample: bool = False) -> Tensor:
    """The index of the largest logit of each categorical. With Gumbel noise added, it is a sample of the softmax."""
    if sample:
        logits = logits - torch.empty(logits.shape).exponential_().log().to(logits.device)
    return torch.stack([part.argmax(-1) for part in logits.split(choices, -1)], -1)


def compute_joint_probs(logits: Tensor, choices: list[int]) -> Tensor:
    """The probability of each joint action, from the logits of its parts: [..., sum(choices)] -> [..., actions]."""
    joint, *parts = (part.softmax(-1) for part in logits.split(choices, -1))
    for part in parts:
        joint = (joint[..., None] * part[..., None, :]).flatten(-2)
    return joint


def apply_straight_through(sample: Tensor, probabilities: Tensor) -> Tensor:
    """x̃ = p + stop_gradient(x − p) (section 3.2)."""
    return probabilities + (sample - probabilities).detach()  # detached: this is the noise


def compute_discounts(dones: Tensor, gamma: float) -> Tensor:
    """γ^k [num_steps, num_envs], where k counts the steps since the episode or the rollout began."""
    steps = torch.arange(len(dones))[:, None]
    return gamma ** (steps - (steps * dones.roll(1, 0)).cummax(0).values)


def compute_exact_values(policy: Tensor, model: tuple[Tensor, Tensor], gamma: float) -> Tensor:
    """V = (I − γ P_π)⁻¹ R_π [..., states], for a `policy` [..., states, actions]."""
    transitions, rewards = model
    chain = torch.einsum("...sa,san->...sn", policy, transitions)
    return torch.linalg.solve(torch.eye(len(rewards)) - gamma * chain, (policy * rewards).sum(-1))


def compute_model_return(policy: Tensor, paths: Trajectories, model: tuple[Tensor, Tensor], gamma: float) -> Tensor:
    """Each env's discounted rewards [num_envs], as a function of `policy` [num_steps, num_envs, states, actions].

    Where an observed episode ends, the episodes that other actions would have led to continue. Without their value,
    the gradient would favour whatever reaches a reward no later than the observed episode did.
    """
    transitions, rewards = (table.flatten(0, 1) for table in model)
    state_count, action_count = policy.shape[-2:]
    values = compute_exact_values(policy[0].detach(), model, min(gamma, 1 - 1e-6))  # detached: θ acts through x̃ alone
    is_last = paths.dones | (torch.arange(len(policy)) == len(policy) - 1)[:, None]
    next_state, terms = torch.zeros_like(values), []
    for table, state_index, action_index, last in zip(policy, paths.states, paths.actions, is_last, strict=True):
        state = apply_straight_through(F.one_hot(state_index, state_count), next_state)
        observed_pair = F.one_hot(state_index * action_count + action_index, state_count * action_count)
        pair = apply_straight_through(observed_pair, (state[:, :, None] * table).flatten(1))
        next_state = pair @ transitions
        tail = gamma * (next_state * values).sum(-1) * last
        terms.append(pair @ rewards + tail - tail.detach())  # detached: the tail adds a gradient, and no value
        next_state = next_state * ~last[:, None]  # a reset passes no gradient
    return (compute_discounts(paths.dones, gamma) * torch.stack(terms)).sum(0)


def compute_log_trick_return(policy: Tensor, paths: Trajectories, gamma: float) -> Tensor:
    """Σ_t G_t log π(a_t|s_t) for each env [num_envs], where G_t is the rest of the episode's discounted rewards."""
    returns, rewards = [torch.zeros_like(paths.rewards[0])], compute_discounts(paths.dones, gamma) * paths.rewards
    for reward, done in zip(rewards.flip(0), paths.dones.flip(0), strict=True):
        returns.append(reward + ~done * returns[-1])
    steps, env_indices = np.indices(paths.states.shape)
    return (torch.stack(returns[1:]).flip(0) * policy[steps, env_indices, paths.states, paths.actions].log()).sum(0)


@torch.no_grad()
def collect_trajectories(policy: TablePolicy, env: envs.VectorEnv, num_steps: int) -> Trajectories:
    choices, steps = env.spaces.choices, []
    for _ in range(num_steps):
        states = policy.find_states(env.obs)
        actions = select_actions(policy.logits[states], choices, sample=True).numpy()
        steps.append((states.numpy(), np.ravel_multi_index(tuple(actions.T), choices), *env.step(actions)))
    states, joint_actions, next_obs, rewards, terminated, truncated = (
        torch.tensor(np.array(x)) for x in zip(*steps, strict=True)
    )
    return Trajectories(
        states, joint_actions, policy.find_states(next_obs), rewards, terminated, terminated | truncated
    )


def train(args: Args, callback: envs.Callback | None = None) -> TablePolicy:
    with envs.Run(__file__, args, callback) as run:
        run.reject_unused("--estimator log-trick", "model", when=args.estimator == "log-trick")
        env = run.make_env(args.num_steps, floats_per_step=4500, discrete=None)
        if not isinstance(task := env.task, envs.TableTask):
            raise envs.RunError(f"{args.env_id} has no tables: use DecisionMaze-v0 or DecisionCorridor-v0")
        policy, model = TablePolicy(env.spaces, torch.tensor(task.observations)), MarkovModel(*task.rewards.shape)
        optimizer = torch.optim.Adam(policy.parameters(), args.learning_rate, eps=1e-5)
        if args.model == "exact":
            model.add_task(task)

        for _ in run.iterate({"agent": policy}, {"optimizer": optimizer, "model": model}):
            paths = collect_trajectories(policy, env, args.num_steps)
            model.add(*paths[:5])
            tables = compute_joint_probs(policy.logits, env.spaces.choices).expand(*paths.states.shape, -1, -1)
            if args.estimator == "value-gradient":
                objective = compute_model_return(tables, paths, model(), args.gamma).mean()
            else:
                objective = compute_log_trick_return(tables, paths, args.gamma).mean()
            (policy.logits.grad,) = torch.autograd.grad(-objective, policy.logits)
            optimizer.step()
            run.log({"losses/policy_loss": -objective, "vg/policy_gradient_norm": policy.logits.grad.norm()})
        run.finish()
    return policy


def load(run_dir: str | Path, best: bool = False) -> TablePolicy:
    """The last policy of a run, or the one with the best evaluation."""
    _, spaces, checkpoint = envs.read_run(__file__, Args, run_dir, best)
    policy = TablePolicy(spaces, checkpoint["agent"]["observations"])
    policy.load_state_dict(checkpoint["agent"])
    return policy


def main() -> None:
    envs.main(__file__, Args, train)


if __name__ == "__main__":
    main()
