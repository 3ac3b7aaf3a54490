"""Proximal Policy Optimization (PPO) for continuous actions.

Collect a rollout with the current policy, estimate how much better than usual each action was (its advantage A),
then reuse the rollout for several epochs. With ratio = π_θ(a|s) / π_old(a|s), the policy maximises

    min(ratio · A, clip(ratio, 1 − ε, 1 + ε) · A)

so a sample's gradient is 0 once its action has become ε more likely (or, if A < 0, ε less likely).

Paper: "Proximal Policy Optimization Algorithms" (Schulman et al., 2017). The other scripts read as changes to this one.

    python ppo_continuous.py --env-id Walker2d-v4
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import envs

if not hasattr(envs, "RunError"):
    raise ImportError(f"`import envs` loaded {envs.__file__ or envs.__path__}, not this project's envs.py")


@dataclass
class Args:
    """PPO for continuous actions."""

    env_id: str = "Walker2d-v4"  # any Gymnasium id, my_module:MyEnv-v0 too
    env_kwargs: envs.EnvKwargs = field(default_factory=dict)  # arguments for the env's constructor
    seed: envs.Index = 1  # the same seed gives the same run
    total_timesteps: envs.Timesteps = 1_000_000  # environment steps, rounded down to whole rollouts
    run_dir: str | None = None  # the run directory, where a run continues; by default a new one under runs/
    init_from: str | None = None  # start from the networks and statistics in this run directory
    num_threads: envs.Width = envs.CORE_COUNT  # cores for the simulator
    device: str = "cpu"  # cpu suits networks this small; or cuda
    compile: bool = False  # run the update through torch.compile, which needs a C++ compiler
    track: bool = False  # also log to wandb
    log_info: list[str] = field(default_factory=list)  # keys of the env's info to log at the ends of episodes
    eval_episodes: envs.Count = 10  # episodes in an evaluation, which takes the most likely action
    eval_interval: envs.Index = 0  # also evaluate every so many iterations, and keep the best policy; 0 is never
    capture_video: bool = False  # record the first episode of the final evaluation

    num_envs: envs.Width = 32  # environments stepped side by side
    num_steps: envs.Size = 64  # steps of each environment in a rollout
    update_epochs: envs.Count = 4  # passes over each rollout
    num_minibatches: envs.Size = 4  # gradient steps in each pass
    learning_rate: envs.Positive = 4e-3  # Adam's step size for the policy
    critic_learning_rate: envs.Positive = 6e-3  # and for the critic
    anneal_lr: bool = True  # decay every learning rate linearly to 0
    max_grad_norm: envs.NonNegative = 0.5  # the limit on the policy's gradient; 0 turns it off
    gamma: envs.Fraction = 0.995  # the discount γ
    gae_lambda: envs.Fraction = 0.93  # λ: 0 relies on the critic, 1 on the observed rewards
    clip_coef: envs.Positive = 0.2  # ε: how far the ratio may move from 1
    ent_coef: envs.NonNegative = 0.01  # the weight of the entropy bonus, which decays with the learning rate
    init_log_std: envs.LogStd = -0.7  # log σ of the policy at the start
    norm_obs: bool = True  # standardise observations by their running statistics


class RunningMeanStd(nn.Module):
    """Standardises by the statistics of all samples so far. They are float64 buffers, so they are saved."""

    mean: Tensor
    std: Tensor
    count: Tensor

    def __init__(self, *shape: int, enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("std", torch.full_like(self.mean, 0 if enabled else 1))
        self.register_buffer("count", torch.tensor(0))

    def update(self, samples: Tensor) -> None:
        """`samples` is [num_steps, num_envs, *shape]."""
        if self.enabled:
            variance, mean = torch.var_mean(samples.double(), (0, 1), correction=0)
            self.count += (batch_size := samples.shape[0] * samples.shape[1])
            fraction = batch_size / self.count.item()
            variance = self.std.square().lerp(variance + (1 - fraction) * (mean - self.mean).square(), fraction)
            self.mean.lerp_(mean, fraction)
            self.std.copy_(variance.sqrt())

    def forward(self, samples: Tensor) -> Tensor:
        """Outliers are limited to 10 deviations. A feature that has not yet varied gives 0, in any units."""
        if self.enabled:
            samples = ((samples - self.mean) / self.std).nan_to_num(0, 0, 0).clamp(-10, 10)
        return samples.float()


class RewardScaler(nn.Module):
    """Divides rewards by the standard deviation of the discounted return, so that values are of order 1 in any task."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__()
        self.statistics, self.gamma = RunningMeanStd(), gamma
        self.discounted_returns = np.zeros(num_envs)  # not saved: a resumed run starts new episodes

    def get_scale(self) -> float:
        return max(self.statistics.std.item(), 1e-4 * abs(self.statistics.mean.item())) or 1.0

    def forward(self, rewards: Tensor, dones: Tensor) -> Tensor:
        """Both tensors are [num_steps, num_envs]."""
        returns = rewards.cpu().numpy().astype(float)
        for row, done in zip(returns, dones.cpu().numpy(), strict=True):
            row += self.gamma * self.discounted_returns
            self.discounted_returns = row * ~done
        self.statistics.update(torch.as_tensor(returns, device=rewards.device))
        return rewards / self.get_scale()


def build_mlp(input_size: int, output_size: int, output_gain: float, width: int = 64) -> nn.Sequential:
    """Two hidden layers. SiLU is as smooth as tanh, and several times cheaper on a CPU."""
    layers = [nn.Linear(input_size, width), nn.Linear(width, width), nn.Linear(width, output_size)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, output_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.SiLU(), layers[1], nn.SiLU(), layers[2])


class Agent(nn.Module):
    """A Gaussian policy N(μ(s), σ²) and a critic V(s). Both take normalised observations."""

    def __init__(self, spaces: envs.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces = spaces
        self.normalize = RunningMeanStd(spaces.obs_size, enabled=args.norm_obs)
        self.actor = build_mlp(spaces.obs_size, spaces.action_size, output_gain=0.01)  # μ starts near 0 everywhere
        self.log_std = nn.Parameter(torch.full((spaces.action_size,), float(args.init_log_std)))
        self.critic = build_mlp(spaces.obs_size, 1, output_gain=1.0)

    def get_policy(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """μ and log σ. Either may depend on the observation."""
        return self.actor(obs), self.log_std

    def get_value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)

    def get_log_prob(self, obs: Tensor, actions: Tensor) -> Tensor:
        return compute_gaussian_log_prob(actions, *self.get_policy(obs))

    def get_entropy(self, obs: Tensor) -> Tensor:
        return (self.get_policy(obs)[1] + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).mean()

    def sample_actions(self, obs: Tensor) -> Tensor:
        mean, log_std = self.get_policy(obs)
        return mean + log_std.exp() * torch.randn(mean.shape).to(mean.device)

    def forward(self, raw_obs: Tensor) -> Tensor:
        """The mean action in the env's units, for flat observations in the env's units."""
        return self.spaces.to_env_units(self.get_policy(self.normalize(raw_obs))[0])

    def act(self, obs: Any) -> np.ndarray:
        """The env's action for the env's observation, or for a batch of them."""
        return self.spaces.act(self, obs)


def build_optimizer(network: nn.Module, part: str, rate: float, part_rate: float) -> torch.optim.Adam:
    """Adam with two groups: the submodule named `part` is the second. A shared parameter is in one of them."""
    groups: list[dict] = [{"params": [], "lr": lr, "initial_lr": lr} for lr in (rate, part_rate)]
    for name, parameter in network.named_parameters():
        groups[part in name.split(".")]["params"].append(parameter)
    return torch.optim.Adam(groups, eps=1e-5, fused=True)


def scale_learning_rates(optimizer: torch.optim.Optimizer, lr_scale: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr_scale * group["initial_lr"]


def compute_gaussian_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """log N(a; μ, σ²) = Σ_i −ε_i² / 2 − log σ_i with ε = (a − μ) / σ, less a constant. [..., actions] -> [...]."""
    noise = (actions - mean) / log_std.exp()
    return -0.5 * (noise * noise).sum(-1) - log_std.sum(-1)


def compute_gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, dones: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016). Every tensor is [num_steps, num_envs].

    δ_t = r_t + γ V(s_t+1) − V(s_t)        A_t = δ_t + γ λ A_t+1

    Truncation ends the recursion but keeps the bootstrap term; termination removes both.
    """
    deltas = rewards + gamma * next_values * ~terminated - values
    decays = gamma * lam * ~dones
    advantages = [torch.zeros_like(deltas[0])]
    for delta, decay in zip(deltas.flip(0), decays.flip(0), strict=True):
        advantages.append(delta + decay * advantages[-1])
    return torch.stack(advantages[1:]).flip(0)


def compute_clipped_surrogate(log_ratio: Tensor, advantages: Tensor, epsilon: float) -> Tensor:
    """PPO's objective for each sample (eq. 7 of its paper). Every tensor is [batch_size].

    min(ratio · A, clip(ratio, 1 − ε, 1 + ε) · A) = min(ratio · A, A + ε |A|)
    """
    return (log_ratio.exp() * advantages).clamp(max=advantages + epsilon * advantages.abs())


def compute_bound_penalty(mean: Tensor, spaces: envs.Spaces) -> Tensor:
    """(|μ| − 1)₊², averaged. Outside the bounds the env clips all actions alike, so nothing else brings μ back."""
    return F.mse_loss(mean, spaces.clip(mean.detach()))  # detached: the nearest valid action is a fixed target


class Rollout(NamedTuple):
    """Whole transitions, each field [num_steps, num_envs, ...]. Observations and rewards are raw; actions unclipped."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor


@torch.no_grad()
def collect_rollout(agent: Agent, env: envs.VectorEnv, num_steps: int) -> Rollout:
    device, transitions = agent.normalize.mean.device, []
    for _ in range(num_steps):
        obs = env.obs
        with torch.inference_mode():
            actions = agent.sample_actions(agent.normalize(torch.from_numpy(obs).to(device))).cpu().numpy()
        transitions.append((obs, actions, *env.step(actions)))
    rollout = Rollout(*(torch.from_numpy(np.array(column)).to(device) for column in zip(*transitions, strict=True)))
    if agent.normalize.count == 0:  # the first update needs statistics; the first policy hardly depends on its input
        agent.normalize.update(rollout.obs)
    return rollout


class Batch(NamedTuple):
    """What the update needs of a rollout, each field [batch_size, ...]."""

    obs: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


@torch.no_grad()
def compute_training_batch(agent: Agent, rollout: Rollout, rewards: Tensor, gamma: float, gae_lambda: float) -> Batch:
    """Evaluate a rollout with the networks that collected it. Advantages are standardised over the whole of it."""
    obs, dones = agent.normalize(rollout.obs), rollout.terminated | rollout.truncated
    values, next_values = agent.get_value(obs), agent.get_value(agent.normalize(rollout.next_obs))
    advantages = compute_gae(rewards, values, next_values, rollout.terminated, dones, gamma, gae_lambda)
    standardized = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    log_probs = agent.get_log_prob(obs, rollout.actions)
    return Batch(*(x.flatten(0, 1) for x in (obs, rollout.actions, log_probs, standardized, advantages + values)))


def sample_minibatches(columns: Sequence[Tensor], epochs: int, count: int) -> Iterator[tuple[Tensor, ...]]:
    """In each epoch, shuffle the samples and split them into `count` minibatches of nearly equal size."""
    for _ in range(epochs):
        indices = torch.randperm(len(columns[0])).to(columns[0].device)
        yield from zip(*(column.index_select(0, indices).tensor_split(count) for column in columns), strict=True)


def compute_loss(agent: Agent, batch: Batch, ent_coef: Tensor, args: Args) -> Tensor:
    """One loss for both networks. Adam ignores the scale of a gradient, so the critic's term needs no weight."""
    mean, log_std = agent.get_policy(batch.obs)
    log_ratio = compute_gaussian_log_prob(batch.actions, mean, log_std) - batch.log_probs
    surrogate = compute_clipped_surrogate(log_ratio, batch.advantages, args.clip_coef)
    objective = (surrogate + ent_coef * log_std.sum(-1)).mean()  # Σ log σ is the entropy, less a constant
    value_loss = F.mse_loss(agent.get_value(batch.obs), batch.returns)
    return value_loss + 2 * compute_bound_penalty(mean, agent.spaces) - objective


def take_ppo_step(optimizer: torch.optim.Optimizer, agent: Agent, batch: Batch, ent_coef: Tensor, args: Args) -> None:
    """One gradient step. Only the policy's gradient is limited. --compile makes one graph of this function."""
    optimizer.zero_grad()
    compute_loss(agent, batch, ent_coef, args).backward()
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], args.max_grad_norm, foreach=True)
    optimizer.step()


@torch.no_grad()
def compute_metrics(agent: Agent, batch: Batch, epsilon: float) -> dict[str, Tensor]:
    """CleanRL's diagnostics, measured once on the whole batch after the update."""
    log_ratio = agent.get_log_prob(batch.obs, batch.actions) - batch.log_probs
    errors = agent.get_value(batch.obs) - batch.returns
    return {
        "losses/policy_loss": -(log_ratio.exp() * batch.advantages).mean(),
        "losses/value_loss": errors.square().mean(),
        "losses/entropy": agent.get_entropy(batch.obs),
        "losses/approx_kl": (log_ratio.expm1() - log_ratio).mean(),
        "losses/clipfrac": (log_ratio.expm1().abs() > epsilon).float().mean(),
        "losses/explained_variance": 1 - errors.var(correction=0) / (batch.returns.var(correction=0) + 1e-8),
    }


def train(args: Args, callback: envs.Callback | None = None) -> Agent:
    with envs.Run(__file__, args, callback) as run:
        env = run.make_env(args.num_steps)
        agent = Agent(env.spaces, args).to(args.device)
        reward_scaler = RewardScaler(args.num_envs, args.gamma).to(args.device)
        optimizer = build_optimizer(agent, "critic", args.learning_rate, args.critic_learning_rate)
        take_step = run.compile(take_ppo_step)

        for progress in run.iterate({"agent": agent, "reward_scaler": reward_scaler}, {"optimizer": optimizer}):
            lr_scale = 1 - progress if args.anneal_lr else 1.0
            scale_learning_rates(optimizer, lr_scale * run.get_warmup_factor())
            rollout = collect_rollout(agent, env, args.num_steps)
            rewards = reward_scaler(rollout.rewards, rollout.terminated | rollout.truncated)
            batch = compute_training_batch(agent, rollout, rewards, args.gamma, args.gae_lambda)
            ent_coef = torch.tensor(lr_scale * args.ent_coef, device=args.device)
            for minibatch in sample_minibatches(batch, args.update_epochs, args.num_minibatches):
                take_step(optimizer, agent, Batch(*minibatch), ent_coef, args)
            run.log(compute_metrics(agent, batch, args.clip_coef))
            agent.normalize.update(rollout.obs)  # only now: the update must see the observations as the rollout did
        run.finish()
    return agent


def load(run_dir: str | Path, best: bool = False) -> Agent:
    """The last agent of a run, or the one with the best evaluation, on the CPU."""
    args, spaces, checkpoint = envs.read_run(__file__, Args, run_dir, best)
    agent = Agent(spaces, args)
    agent.load_state_dict(checkpoint["agent"])
    return agent


def main() -> None:
    envs.main(__file__, Args, train)


if __name__ == "__main__":
    main()
