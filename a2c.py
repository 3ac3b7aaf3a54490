"""Advantage actor-critic (A2C) and REINFORCE, for continuous and discrete actions.

The log-trick turns the gradient of the return into an average over the actions that were taken:

    ∇J = E[ A · ∇ log π_θ(a|s) ]

A2C takes the advantage A from a critic, by GAE. REINFORCE has no critic, and A is the return to the end of the episode.
Each takes one gradient step on a transition and then discards it, so there is no ratio and no clip.

Paper: "Long-Horizon Value Gradient Methods on Stiefel Manifold" (Ok, 2022), section 2.2 and Algorithm 1.

    python a2c.py --env-id CartPole-v1

New since ppo_continuous.py: categorical policies. Gone: epochs, minibatches and the surrogate.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

import envs

if not hasattr(envs, "RunError"):
    raise ImportError(f"`import envs` loaded {envs.__file__ or envs.__path__}, not this project's envs.py")


@dataclass
class Args:
    """A2C and REINFORCE."""

    env_id: str = "CartPole-v1"  # any Gymnasium id, my_module:MyEnv-v0 too
    env_kwargs: envs.EnvKwargs = field(default_factory=dict)  # arguments for the env's constructor
    seed: envs.Index = 1  # the same seed gives the same run
    total_timesteps: envs.Timesteps = 1_000_000  # environment steps, rounded down to whole rollouts
    run_dir: str | None = None  # the run directory, where a run continues; by default a new one under runs/
    init_from: str | None = None  # start from the networks and statistics in this run directory
    num_threads: envs.Width = envs.CORE_COUNT  # cores for the simulator
    device: str = "cpu"  # cpu suits networks this small; or cuda
    track: bool = False  # also log to wandb
    log_info: list[str] = field(default_factory=list)  # keys of the env's info to log at the ends of episodes
    eval_episodes: envs.Count = 10  # episodes in an evaluation, which takes the most likely action
    eval_interval: envs.Index = 0  # also evaluate every so many iterations, and keep the best policy; 0 is never
    capture_video: bool = False  # record the first episode of the final evaluation

    reinforce: bool = False  # use the returns of whole episodes, and no critic
    num_envs: envs.Width = 32  # environments stepped side by side
    num_steps: envs.Size | None = None  # steps of each environment in a rollout: 24, or 128 for REINFORCE
    learning_rate: envs.Positive | None = None  # Adam's step size for the policy: 3e-3, or 1e-3 for discrete A2C
    critic_learning_rate: envs.Positive | None = None  # and for the critic: 1.2e-2, or 6e-3 with discrete actions
    anneal_lr: bool = True  # decay every learning rate linearly to 0
    max_grad_norm: envs.NonNegative = 0.5  # the limit on the policy's gradient; 0 turns it off
    gamma: envs.Fraction = 0.995  # the discount γ
    gae_lambda: envs.Fraction = 0.95  # λ: 0 relies on the critic, 1 on the observed rewards
    ent_coef: envs.NonNegative = 0.002  # the weight of the entropy bonus
    init_log_std: envs.LogStd = -0.8  # log σ of a continuous policy at the start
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
    """A policy and a critic V(s). The actor gives logits for discrete actions, and otherwise a Gaussian's mean."""

    def __init__(self, spaces: envs.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces = spaces
        self.normalize = RunningMeanStd(spaces.obs_size, enabled=args.norm_obs)
        self.actor = build_mlp(spaces.obs_size, sum(spaces.choices) or spaces.action_size, output_gain=0.01)
        self.log_std = nn.Parameter(torch.full((spaces.action_size,), float(args.init_log_std)))
        self.critic = build_mlp(spaces.obs_size, 1, output_gain=1.0)

    def get_policy(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The logits or μ, and log σ, which discrete actions do not use."""
        return self.actor(obs), self.log_std

    def sample_actions(self, obs: Tensor) -> Tensor:
        outputs, log_std = self.get_policy(obs)
        if self.spaces.choices:
            return select_actions(outputs, self.spaces.choices, sample=True)
        return outputs + log_std.exp() * torch.randn(outputs.shape).to(outputs.device)

    def forward(self, raw_obs: Tensor) -> Tensor:
        """The env's most likely action, for flat observations in the env's units."""
        outputs, choices = self.get_policy(self.normalize(raw_obs))[0], self.spaces.choices
        return self.spaces.to_env_units(select_actions(outputs, choices) if choices else outputs)

    def act(self, obs: Any) -> np.ndarray:
        """The env's action for the env's observation, or for a batch of them."""
        return self.spaces.act(self, obs)


def build_optimizer(network: nn.Module, part: str, rate: float, part_rate: float) -> torch.optim.Adam:
    """Adam with two groups: the submodule named `part` is the second. A shared parameter is in one of them."""
    groups: list[dict] = [{"params": [], "lr": lr, "initial_lr": lr} for lr in (rate, part_rate)]
    for name, parameter in network.named_parameters():
        groups[part in name.split(".")]["params"].append(parameter)
    return torch.optim.Adam(groups, eps=1e-5, fused=True)


def select_actions(logits: Tensor, choices: list[int], sample: bool = False) -> Tensor:
    """The index of the largest logit of each categorical. With Gumbel noise added, it is a sample of the softmax."""
    if sample:
        logits = logits - torch.empty(logits.shape).exponential_().log().to(logits.device)
    return torch.stack([part.argmax(-1) for part in logits.split(choices, -1)], -1)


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


def initialize_critic(agent: Agent, rollout: Rollout, gamma: float) -> None:
    """Start V at the value of the mean reward. From 0, a constant cost would first be learned as a cost of large
    observations, and the policy would learn to stay still before it found any other reward.

    The early reward scale is too small, so this overshoots, which favours large observations. With continuous actions
    the policy then learns ever larger ones, so their critic starts at 0.
    """
    horizon = 1 / (1 - gamma + rollout.terminated.float().mean()).clamp(min=1e-3)
    [*agent.critic.parameters()][-1].data.add_(horizon * rollout.rewards.mean())  # the output's bias


def compute_policy_loss(agent: Agent, obs: Tensor, actions: Tensor, advantages: Tensor, ent_coef: float) -> dict:
    """The loss whose gradient is eq. 2.5, and the entropy."""
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    outputs, log_std = agent.get_policy(obs)
    if agent.spaces.choices:
        parts = [Categorical(logits=logits, validate_args=False) for logits in outputs.split(agent.spaces.choices, -1)]
        log_probs = torch.stack([part.log_prob(actions[..., i]) for i, part in enumerate(parts)], -1)
        entropy, penalty = torch.stack([part.entropy() for part in parts]).sum(0).mean(), outputs.new_zeros(())
    else:
        policy = Normal(outputs, log_std.exp(), validate_args=False)
        log_probs, entropy = policy.log_prob(actions), policy.entropy().sum(-1).mean()
        penalty = 0.1 * F.mse_loss(outputs, agent.spaces.clip(outputs))  # it brings back a mean that the env clips
    loss = penalty - (advantages * log_probs.sum(-1)).mean() - ent_coef * entropy
    return {"losses/policy_loss": loss, "losses/entropy": entropy}


def compute_a2c_losses(agent: Agent, rollout: Rollout, args: Args) -> envs.Metrics:
    obs, terminated, dones = agent.normalize(rollout.obs), rollout.terminated, rollout.terminated | rollout.truncated
    values = agent.critic(obs).squeeze(-1)
    with torch.no_grad():  # the advantage is a weight for the policy and a target for the critic
        next_values = agent.critic(agent.normalize(rollout.next_obs)).squeeze(-1)
        advantages = compute_gae(rollout.rewards, values, next_values, terminated, dones, args.gamma, args.gae_lambda)
    losses = compute_policy_loss(agent, obs, rollout.actions, advantages, args.ent_coef)
    return losses | {
        "losses/value_loss": F.mse_loss(values, advantages + values.detach())
    }  # eq. 2.4; detached: a target


def compute_reinforce_losses(agent: Agent, history: list[Rollout], args: Args) -> envs.Metrics:
    """The loss on the episodes that ended in the last rollout. It trims `history` to the unfinished episodes."""
    steps = Rollout(*map(torch.cat, zip(*history, strict=True)))
    dones, zeros = steps.terminated | steps.truncated, torch.zeros_like(steps.rewards)
    returns = compute_gae(steps.rewards, zeros, zeros, dones, dones, args.gamma, 1.0)  # with V = 0 and λ = 1
    future_end_counts = dones.flip(0).cumsum(0).flip(0)
    mask = (future_end_counts > 0) & (future_end_counts <= future_end_counts[-len(history[-1].obs)])
    pending_length = int((future_end_counts == 0).sum(0).max())
    if pending_length > envs.MAX_EPISODE_LENGTH:
        raise envs.RunError(f"--reinforce needs episodes that end; the limit is {envs.MAX_EPISODE_LENGTH} steps")
    del history[: len(history) - math.ceil(pending_length / len(history[-1].obs))]
    obs = agent.normalize(steps.obs[mask])
    return compute_policy_loss(agent, obs, steps.actions[mask], returns[mask], args.ent_coef) if mask.any() else {}


def train(args: Args, callback: envs.Callback | None = None) -> Agent:
    with envs.Run(__file__, args, callback) as run:
        num_steps = args.num_steps or (128 if args.reinforce else 24)
        env = run.make_env(num_steps, floats_per_step=1024, discrete=None)
        run.reject_unused(f"--env-id {args.env_id}", "init_log_std", when=env.spaces.choices)
        if args.reinforce:
            run.reject_unused("--reinforce", "gae_lambda", "critic_learning_rate")
            env.rollout_length = math.inf  # no staggering, which would truncate episodes
        agent = Agent(env.spaces, args).to(args.device)
        reward_scaler = RewardScaler(args.num_envs, args.gamma).to(args.device)
        # At the higher rates, logits saturate too soon: on CartPole, into a slow drift off the track.
        defaults = (1e-3, 6e-3) if env.spaces.choices and not args.reinforce else (3e-3, 1.2e-2)
        rates = args.learning_rate or defaults[0], args.critic_learning_rate or defaults[1]
        optimizer = build_optimizer(agent, "critic", *rates)
        history = []

        for progress in run.iterate({"agent": agent, "reward_scaler": reward_scaler}, {"optimizer": optimizer}):
            lr_scale = 1 - progress if args.anneal_lr else 1.0
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * lr_scale * run.get_warmup_factor()
            rollout = collect_rollout(agent, env, num_steps)
            rollout = rollout._replace(rewards=reward_scaler(rollout.rewards, rollout.terminated | rollout.truncated))
            if progress == 0 and env.spaces.choices and not args.init_from:
                initialize_critic(agent, rollout, args.gamma)
            if args.reinforce:
                history.append(rollout)
                losses = compute_reinforce_losses(agent, history, args)
            else:
                losses = compute_a2c_losses(agent, rollout, args)
            if losses:
                optimizer.zero_grad()
                (losses["losses/policy_loss"] + losses.get("losses/value_loss", 0)).backward()
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], args.max_grad_norm or math.inf)
                optimizer.step()
            run.log(losses)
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
