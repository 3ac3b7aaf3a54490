"""Value-gradient PPO (VG-PPO), as the thesis states it.

PPO learns that an action was good from its correlation with the rewards that followed. A value gradient uses a learned
model instead: g_t = ∂A_t/∂a_t says in which direction the action should have moved, through every later state and
reward. That has far less noise, but it passes through a long product of the model's Jacobians, which can explode. So
the model is built of orthogonal layers (stiefel.py), through which a gradient cannot grow. The policy maximises

    (1 − w) · PPO's objective  +  w · mask · ratio · g_t · (μ_θ(s_t) + σ_θ ε_t)

where the mask is 0 on the samples that PPO would clip. w = 1 is the thesis's VG-PPO, and a rising w is its hybrid.

Paper: "Long-Horizon Value Gradient Methods on Stiefel Manifold" (Ok, 2022), Algorithm 4; equation numbers are its own.

    python vg_ppo_thesis.py --env-id Walker2d-v4

New since ppo_continuous.py: the models and their replay buffer, the scan that gives g_t, and the second term.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import envs
import stiefel

if not hasattr(envs, "RunError"):
    raise ImportError(f"`import envs` loaded {envs.__file__ or envs.__path__}, not this project's envs.py")

Transitions = tuple[Tensor, Tensor, Tensor]  # (s, a, s'), with the states as the model sees them


@dataclass
class Args:
    """VG-PPO as the thesis states it. The defaults are its hybrid."""

    env_id: str = "Walker2d-v4"  # any Gymnasium id, my_module:MyEnv-v0 too
    env_kwargs: envs.EnvKwargs = field(default_factory=dict)  # arguments for the env's constructor
    seed: envs.Index = 1  # the same seed gives the same run
    total_timesteps: envs.Timesteps = 1_000_000  # environment steps, rounded down to whole rollouts
    run_dir: str | None = None  # the run directory, where a run continues; by default a new one under runs/
    init_from: str | None = None  # start from the networks and statistics in this run directory
    init_model_from: str | None = None  # start from the dynamics model in this run directory
    num_threads: envs.Width = envs.CORE_COUNT  # cores for the simulator
    device: str = "cpu"  # cpu suits networks this small; or cuda
    track: bool = False  # also log to wandb
    log_info: list[str] = field(default_factory=list)  # keys of the env's info to log at the ends of episodes
    eval_episodes: envs.Count = 10  # episodes in an evaluation, which takes the most likely action
    eval_interval: envs.Index = 0  # also evaluate every so many iterations, and keep the best policy; 0 is never
    capture_video: bool = False  # record the first episode of the final evaluation

    num_envs: envs.Width = 32  # K: environments stepped side by side
    num_steps: envs.Size = 64  # n: steps of each environment in a rollout
    update_epochs: envs.Count = 8  # E: passes over each rollout
    num_minibatches: envs.Size = 8  # gradient steps in each pass
    learning_rate: envs.Positive = 1e-3  # Adam's step size for the policy
    critic_learning_rate: envs.Positive = 1e-3  # and for the critic
    anneal_lr: bool = True  # decay every learning rate linearly to 0
    max_grad_norm: envs.NonNegative = 0.5  # the limit on the policy's gradient; 0 turns it off
    gamma: envs.Fraction = 0.995  # the discount γ
    gae_lambda: envs.Fraction = 0.93  # λ: 0 relies on the critic, 1 on the observed rewards
    clip_coef: envs.Positive = 0.2  # ε: how far the ratio may move from 1
    target_kl: envs.NonNegative = 0.05  # the policy's steps on a rollout stop at this KL; 0 turns that off
    ent_coef: envs.NonNegative = 0.01  # the weight of the entropy bonus, which decays with the learning rate
    init_log_std: envs.LogStd = -0.5  # log σ of the policy at the start
    norm_obs: bool = True  # standardise observations by their running statistics

    model: Literal["stiefel", "stiefel-residual", "mlp"] = "stiefel"  # the dynamics model
    latent_size: envs.Width | None = None  # the models and the critic take an encoder's output of this size
    model_steps: envs.Count = 8  # gradient steps on the models after each rollout, of 256 samples each
    model_learning_rate: envs.Positive = 4e-3  # Adam's step size for the models
    core_learning_rate: envs.Positive = 1e-3  # and for the dynamics' core, whose noise a long product would multiply
    buffer_size: envs.Size = 50_000  # the latest transitions, kept for fitting the models
    true_reward: bool = False  # differentiate the env's own `differentiable_reward`, as the thesis does
    chunk_length: envs.Size = 64  # h: the most steps that a gradient travels back
    vg_lambda: envs.Fraction | None = None  # the scan's λ; by default GAE's, as in the thesis
    policy_path: bool = False  # let the gradient pass through later actions too; the thesis cuts that path
    max_growth: envs.Positive = 1.5  # stiefel-residual only: how much the gradient may grow in one step back
    mix: Literal["constant", "linear"] = "linear"  # whether w is constant, or rises from 0
    vg_weight: envs.Fraction | None = None  # w, or its last value: by default 1 if constant, and 0.1 if linear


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
    """A Gaussian policy N(μ(s), σ²) and a critic V(encoder(s)). Both take normalised observations."""

    def __init__(self, spaces: envs.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces = spaces
        self.normalize = RunningMeanStd(spaces.obs_size, enabled=args.norm_obs)
        self.actor = build_mlp(spaces.obs_size, spaces.action_size, output_gain=0.01)  # μ starts near 0 everywhere
        self.log_std = nn.Parameter(torch.full((spaces.action_size,), float(args.init_log_std)))
        self.critic = build_mlp(args.latent_size or spaces.obs_size, 1, output_gain=1.0)
        self.encoder = nn.Linear(spaces.obs_size, args.latent_size) if args.latent_size else nn.Identity()

    def get_policy(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """μ and log σ. Either may depend on the observation."""
        return self.actor(obs), self.log_std

    def get_value(self, obs: Tensor) -> Tensor:
        return self.critic(self.encoder(obs).detach()).squeeze(-1)  # detached: the models train the encoder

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


class StiefelCore(nn.Module):
    """The thesis's model (section 3.1): s' = W₂ modReLU(W₁ s + U a), where W₁ and W₂ are orthogonal.

    Its Jacobian in s cannot lengthen a vector. U is unconstrained, since it is not on the path from state to state.
    It starts as s' = s, with 16 extra dimensions into which it can rotate what the task discards.
    """

    def __init__(self, state_size: int, action_size: int) -> None:
        super().__init__()
        width = state_size + 16
        self.state_in = stiefel.Orthogonal(state_size, width, identity=True)
        self.action_in = nn.Linear(action_size, width, bias=False)
        self.activation = stiefel.ModReLU(width)
        self.state_out = stiefel.Orthogonal(width, state_size, identity=True)
        nn.init.zeros_(self.action_in.weight)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.state_out(self.activation(self.state_in(states) + self.action_in(actions)))


CORES = {"stiefel": StiefelCore, "stiefel-residual": StiefelCore}


class Dynamics(nn.Module):
    """s' ~ N(f(s, a), σ_f²). σ_f does not depend on the state, so it adds nothing to the Jacobian (section 3.2).

    f is core(s, a) + MLP(s, a) for stiefel-residual, s + MLP(s, a) for mlp, and otherwise core(s, a).
    """

    def __init__(self, spaces: envs.Spaces, normalize: RunningMeanStd, kind: str, state_size: int) -> None:
        super().__init__()
        self.spaces, self.normalize, sizes = spaces, normalize, (state_size, spaces.action_size)
        self.std_parameter = nn.Parameter(torch.zeros(2, 1, state_size))  # for the core alone, then the whole model
        self.core = CORES[kind](*sizes) if kind in CORES else None
        has_mlp = kind in ("mlp", "stiefel-residual")
        self.residual_mlp = build_mlp(sum(sizes), state_size, output_gain=0.01, width=128) if has_mlp else None
        self.delta_statistics = RunningMeanStd(state_size)  # of s' − s, whose deviation is the unit of the errors

    def encode(self, raw_obs: Tensor) -> Tensor:
        return self.normalize(raw_obs)

    def decode_delta(self, delta: Tensor) -> Tensor:
        return self.normalize.std * delta

    def get_unit(self) -> Tensor:
        return self.delta_statistics.std.float().clamp(min=0.01)

    def compute_terms(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor | float]:
        """The core's prediction, and the MLP's correction to it. `actions` are clipped, as the env saw them."""
        base = self.core(states, actions) if self.core else states
        return base, self.get_unit() * self.residual_mlp(torch.cat([states, actions], -1)) if self.residual_mlp else 0

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        base, correction = self.compute_terms(states, self.spaces.clip(actions))
        return base + correction

    def compute_loss(self, states: Tensor, actions: Tensor, next_states: Tensor) -> Tensor:
        """The negative log likelihood (eq. 3.1), less a constant, of the core alone and of the whole model."""
        base, correction = self.compute_terms(states, self.spaces.clip(actions))
        core_error = base - next_states
        errors = torch.stack([core_error, core_error.detach() + correction])  # detached: the MLP fits only the residual
        std = 0.1 + self.std_parameter.exp()  # without a floor, an exactly predicted dimension would dominate
        return (0.5 * (errors / (self.get_unit() * std)).square() + std.log()).mean()

    @torch.no_grad()
    def predict(self, obs: Any, action: Any) -> np.ndarray:
        """The mean next observation, flat, for the env's observation and action or for a batch of them."""
        raw_obs = torch.as_tensor(self.spaces.flatten(obs))
        states, actions = self.encode(raw_obs), torch.as_tensor(self.spaces.to_policy_units(action)).float()
        return (raw_obs + self.decode_delta(self(states, actions) - states)).numpy()


class RewardTerminationModel(nn.Module):
    """The reward and the probability of termination, learned from (s, a, s')."""

    def __init__(self, spaces: envs.Spaces, state_size: int) -> None:
        super().__init__()
        self.spaces, self.statistics = spaces, RunningMeanStd()
        self.net = build_mlp(2 * state_size + spaces.action_size, 2, output_gain=0.01)

    def compute_outputs(self, states: Tensor, actions: Tensor, next_states: Tensor) -> tuple[Tensor, ...]:
        return self.net(torch.cat([states, self.spaces.clip(actions), next_states], -1)).unbind(-1)

    def forward(self, *transitions: Tensor) -> tuple[Tensor, Tensor]:
        standardized_rewards, logits = self.compute_outputs(*transitions)
        return self.statistics.mean + self.statistics.std * standardized_rewards, logits.sigmoid()

    def compute_loss(self, transitions: Transitions, rewards: Tensor, terminated: Tensor) -> Tensor:
        standardized_rewards, logits = self.compute_outputs(*transitions)
        reward_loss = F.mse_loss(standardized_rewards, self.statistics(rewards))
        return reward_loss + F.binary_cross_entropy_with_logits(logits, terminated.float())


class ReplayBuffer(nn.Module):
    """The latest `capacity` raw transitions (s, a, s', r, terminated), in a ring buffer."""

    transitions: Tensor
    count: Tensor

    def __init__(self, capacity: int, spaces: envs.Spaces, seed: int) -> None:
        super().__init__()
        self.widths, self.seed = [spaces.obs_size, spaces.action_size, spaces.obs_size, 1, 1], seed
        self.register_buffer("transitions", torch.zeros(capacity, sum(self.widths), dtype=torch.float64))
        self.register_buffer("count", torch.tensor(0))

    def add(self, rollout: Rollout) -> None:
        rows = torch.column_stack([column.flatten(0, 1).double() for column in rollout[:5]])[-len(self.transitions) :]
        self.transitions[(int(self.count) + torch.arange(len(rows))) % len(self.transitions)] = rows
        self.count += len(rows)

    def sample(self, batch_count: int, batch_size: int = 256) -> Iterator[tuple[Tensor, ...]]:
        """It has its own generator, so that fitting the models does not alter the policy's random numbers."""
        generator = np.random.default_rng([self.seed, int(self.count)])
        for _ in range(batch_count):
            indices = torch.as_tensor(generator.integers(min(int(self.count), len(self.transitions)), size=batch_size))
            obs, actions, next_obs, rewards, terminated = self.transitions[indices].split(self.widths, 1)
            yield obs, actions.float(), next_obs, rewards[:, 0], terminated[:, 0]


class LatentDynamics(Dynamics):
    """The model on z = encoder(s) (section 3.2). Without --latent-size, z is s."""

    def __init__(self, agent: Agent, args: Args) -> None:
        super().__init__(agent.spaces, agent.normalize, args.model, args.latent_size or agent.spaces.obs_size)
        self.encoder, size = agent.encoder, args.latent_size
        self.decoder = nn.Linear(size, agent.spaces.obs_size, bias=False) if size else None

    def encode(self, raw_obs: Tensor) -> Tensor:
        return self.encoder(self.normalize(raw_obs))

    def decode_delta(self, delta: Tensor) -> Tensor:
        return self.normalize.std * (self.decoder(delta) if self.decoder else delta)


def build_optimizer(network: nn.Module, part: str, rate: float, part_rate: float) -> torch.optim.Adam:
    """Adam with two groups: the submodule named `part` is the second. A shared parameter is in one of them."""
    groups: list[dict] = [{"params": [], "lr": lr, "initial_lr": lr} for lr in (rate, part_rate)]
    for name, parameter in network.named_parameters():
        groups[part in name.split(".")]["params"].append(parameter)
    return torch.optim.Adam(groups, eps=1e-5, fused=True)


def scale_learning_rates(optimizer: torch.optim.Optimizer, lr_scale: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr_scale * group["initial_lr"]


def take_step(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float = 0.0) -> None:
    """One step on `loss`. A `max_grad_norm` above 0 limits the gradient of the first group, which is the policy's."""
    optimizer.zero_grad()
    loss.backward()
    if max_grad_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_grad_norm, foreach=True)
    optimizer.step()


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


def clip_by_norm(vectors: Tensor, max_norm: Tensor) -> Tensor:
    """Shorten the vectors [..., size] that are longer than `max_norm` [..., 1]."""
    return vectors * (max_norm / (vectors.norm(dim=-1, keepdim=True) + 1e-20)).clamp(max=1)


def compute_lambdas(dones: Tensor, lam: float, chunk_length: int) -> Tensor:
    """λ_t [num_steps, num_envs]: `lam`, but 0 where an episode, a chunk or the rollout ends."""
    lambdas = lam * ~dones
    lambdas[chunk_length - 1 :: chunk_length] = lambdas[-1] = 0
    return lambdas


def compute_one_step_terms(
    rewards: Tensor, termination_probs: Tensor, next_values: Tensor, terminated: Tensor, lambdas: Tensor, gamma: float
) -> Tensor:
    """The part of A_t that needs no dynamics model. Its gradients in s, a and s' are the scan's d_s, d_a and d_s'.

    r(s, a, s') + γ (1 − terminated) (1 − λ_t) V(s') − γ V(s') P(termination | s, a, s')
    """
    termination_cost = next_values.detach() * termination_probs  # detached: V's own gradient is in the second term
    return rewards + gamma * (~terminated * (1 - lambdas) * next_values - termination_cost)


@torch.enable_grad()
def backpropagate_action_gradients(
    dynamics: Callable[[Tensor, Tensor], Tensor],
    policy_mean: Callable[[Tensor], Tensor] | None,
    transitions: Transitions,
    one_step_gradients: tuple[Tensor, ...],
    decays: Tensor,
    chunk_length: int,
    max_growth: float | None = None,
) -> Tensor:
    """The scan: g_t = ∂A_t/∂a_t [num_steps, num_envs, actions], backwards along the observed states (eqs. 3.6, 3.7).

    `one_step_gradients` is (d_s, d_a, d_s'), and `decays` is γ λ_t. With the model f:

        c_t = d_s' + γ λ_t p_t+1        the gradient in the next state
        g_t = d_a + (∂f/∂a)ᵀ c_t        the gradient in the action
        p_t = d_s + (∂f/∂s)ᵀ c_t        the gradient in this state; plus (∂μ/∂s)ᵀ g_t if `policy_mean` is given
    """
    (states, actions, _), (d_state, d_action, d_next_state) = transitions, one_step_gradients
    g, p = torch.zeros_like(actions), states.new_zeros(len(states) + 1, *states.shape[1:])
    for i in reversed(range(min(chunk_length, len(states)))):  # all chunks take their steps together
        t, next_t = slice(i, len(states), chunk_length), slice(i + 1, None, chunk_length)
        s, a = states[t].clone().requires_grad_(), actions[t].clone().requires_grad_()
        c = d_next_state[t] + decays[t, :, None] * p[next_t]
        state_gradient, action_gradient = torch.autograd.grad((c * dynamics(s, a)).sum(), (s, a))
        g[t] = d_action[t] + action_gradient
        if policy_mean:
            state_gradient = state_gradient + torch.autograd.grad((g[t] * policy_mean(s)).sum(), s)[0]
        if max_growth:
            state_gradient = clip_by_norm(state_gradient, max_growth * c.norm(dim=-1, keepdim=True))
        p[t] = d_state[t] + state_gradient
    return g


@torch.no_grad()
def standardize_gradients(gradients: Tensor, std: Tensor) -> Tensor:
    """Put g_t [batch_size, actions] on the advantages' scale: σ g gets a root mean square norm of 1."""
    scaled = (std * gradients).double()  # through an unconstrained model, the squares can overflow float32
    scaled = clip_by_norm(scaled, 5 * scaled.norm(dim=-1).mean())  # contacts give outliers
    return (scaled / (scaled.square().sum(-1).mean().sqrt() + 1e-20)).to(gradients.dtype) / std


def compute_value_gradient_surrogate(
    actions: Tensor, gradients: Tensor, log_ratio: Tensor, advantages: Tensor, epsilon: float
) -> Tensor:
    """mask · ratio · g_t · ã_t for each sample, where `actions` is ã = μ_θ + σ_θ ε (eqs. 3.7 and 3.9).

    The mask is eq. 3.8's: 0 on the samples that PPO clips. Eq. 3.9 as printed also stops all samples with A < 0.
    """
    ratio = log_ratio.detach().exp()  # detached: here it only reweights old samples, and θ acts through ã
    mask = ratio * advantages <= advantages + epsilon * advantages.abs()
    return mask * ratio * (gradients * actions).sum(-1)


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


@torch.no_grad()
def update_model_statistics(dynamics: Dynamics, reward_model: RewardTerminationModel, rollout: Rollout) -> Tensor:
    """Take the models' units from a rollout that they have not seen, and return the dynamics' squared error on it."""
    states, next_states = dynamics.encode(rollout.obs), dynamics.encode(rollout.next_obs)
    dynamics.delta_statistics.count.zero_()
    dynamics.delta_statistics.update(next_states - states)
    reward_model.statistics.update(rollout.rewards)
    return ((dynamics(states, rollout.actions) - next_states) / dynamics.get_unit()).square().mean()


def update_models(
    dynamics: LatentDynamics, reward_model: RewardTerminationModel, optimizer: torch.optim.Adam, batches: Iterable
) -> None:
    """One step on each batch from the replay buffer."""
    models = nn.ModuleList([dynamics, reward_model]).requires_grad_(True)
    for obs, actions, next_obs, rewards, terminated in batches:
        states, next_states = dynamics.encode(obs), dynamics.encode(next_obs).detach()  # detached: z' is a target
        transitions = states, actions, next_states
        loss = dynamics.compute_loss(*transitions) + reward_model.compute_loss(transitions, rewards, terminated)
        if dynamics.decoder:  # reconstructing s keeps z from collapsing
            loss = loss + 10 * F.mse_loss(dynamics.decoder(states), dynamics.normalize(obs))
        take_step(optimizer, loss)
        stiefel.fold(dynamics)
    models.requires_grad_(False)  # from here on only the inputs need a gradient, which is far cheaper in a wide model


def build_reward_function(
    reward_model: RewardTerminationModel, normalize: RunningMeanStd, env: envs.VectorEnv, true_reward: bool
) -> Callable[[Transitions, Rollout], tuple[Tensor, Tensor]]:
    """A function that gives a rollout's raw rewards and probabilities of termination, differentiably in (s, a, s')."""
    compute_true_rewards = env.get_true_reward() if true_reward else None

    def predict_rewards(transitions: Transitions, rollout: Rollout) -> tuple[Tensor, Tensor]:
        rewards, termination_probs = reward_model(*transitions)
        if compute_true_rewards:
            states, actions, next_states = transitions
            # Detached: each difference is 0, and carries the gradient from the normalised state to the raw one.
            obs = rollout.obs + normalize.std * (states - states.detach())
            next_obs = rollout.next_obs + normalize.std * (next_states - next_states.detach())
            rewards = compute_true_rewards(obs.float(), actions, next_obs.float())
        return rewards, termination_probs

    return predict_rewards


@torch.no_grad()
def compute_action_gradients(
    agent: Agent, dynamics: Dynamics, predict_rewards: Callable, reward_scale: float, rollout: Rollout, args: Args
) -> Tensor:
    """g_t for each step, in raw reward units. It is computed before the epochs, so the critic here is V^data."""
    transitions = dynamics.encode(rollout.obs), rollout.actions, dynamics.encode(rollout.next_obs)
    lam = args.gae_lambda if args.vg_lambda is None else args.vg_lambda
    lambdas = compute_lambdas(rollout.terminated | rollout.truncated, lam, args.chunk_length)
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in transitions]  # detached: the leaves of a new graph
        next_values = reward_scale * agent.critic(inputs[2]).squeeze(-1)
        rewards, probs = predict_rewards(inputs, rollout)
        terms = compute_one_step_terms(rewards, probs, next_values, rollout.terminated, lambdas, args.gamma)
        gradients = torch.autograd.grad(terms.sum(), inputs, materialize_grads=True)
    policy_mean = (lambda states: agent.get_policy(states)[0]) if args.policy_path else None
    options = args.chunk_length, args.max_growth if args.model == "stiefel-residual" else None
    return backpropagate_action_gradients(dynamics, policy_mean, transitions, gradients, args.gamma * lambdas, *options)


def compare_gradients(agent: Agent, batch: Batch, gradients: Tensor) -> dict[str, Tensor]:
    """The policy gradient and the value gradient of the actor's weights, before the update."""
    (mean, log_std), parameters = agent.get_policy(batch.obs), list(agent.actor.parameters())
    scores = (batch.actions - mean) / (2 * log_std).exp()  # ∂ log π / ∂μ
    pg, vg = (
        nn.utils.parameters_to_vector(torch.autograd.grad(mean, parameters, x / len(mean), retain_graph=True))
        for x in (batch.advantages[:, None] * scores, gradients)
    )
    cosine = F.cosine_similarity(pg, vg, 0)
    return {"vg/agreement": cosine, "vg/policy_gradient_norm": pg.norm(), "vg/value_gradient_norm": vg.norm()}


def update_agent(
    agent: Agent, optimizer: torch.optim.Adam, batch: Batch, g_t: Tensor, weight: float, ent_coef: float, args: Args
) -> None:
    """The epochs of Algorithm 4. The mask follows the sign of A, not g, so only `target_kl` bounds the second term."""
    is_within_kl = True
    for *columns, g in sample_minibatches([*batch, g_t], args.update_epochs, args.num_minibatches):
        obs, actions, log_probs, advantages, returns = columns
        mean, log_std = agent.get_policy(obs)
        log_ratio = compute_gaussian_log_prob(actions, mean, log_std) - log_probs
        loss = F.mse_loss(agent.get_value(obs), returns)
        is_within_kl &= not 0 < args.target_kl < (log_ratio.expm1() - log_ratio).mean()
        if is_within_kl:
            pg_term = compute_clipped_surrogate(log_ratio, advantages, args.clip_coef) + ent_coef * log_std.sum(-1)
            actions = mean + log_std.exp() * ((actions - mean) / log_std.exp()).detach()  # detached: this is ε
            vg_term = compute_value_gradient_surrogate(actions, g, log_ratio, advantages, args.clip_coef)
            loss = loss + 2 * compute_bound_penalty(mean, agent.spaces) - pg_term.lerp(vg_term, weight).mean()
        take_step(optimizer, loss, args.max_grad_norm)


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
        run.reject_unused(f"--model {args.model}", "core_learning_rate", when=args.model == "mlp")
        run.reject_unused(f"--model {args.model}", "max_growth", when=args.model != "stiefel-residual")
        run.reject_unused(f"--num-steps {args.num_steps}", "chunk_length", when=args.chunk_length > args.num_steps)
        if args.latent_size and (args.true_reward or args.policy_path):
            raise envs.RunError("--true-reward and --policy-path need the observation, which --latent-size replaces")
        env = run.make_env(args.num_steps, floats_per_step=1024)
        env.check_storage(args.buffer_size, "--buffer-size")
        agent = Agent(env.spaces, args).to(args.device)
        reward_scaler = RewardScaler(args.num_envs, args.gamma).to(args.device)
        with torch.random.fork_rng([]):  # so that with --vg-weight 0 and --target-kl 0 the run is exactly PPO's
            dynamics = LatentDynamics(agent, args).to(args.device)
            reward_model = RewardTerminationModel(env.spaces, args.latent_size or env.obs_size).to(args.device)
        predict_rewards = build_reward_function(reward_model, agent.normalize, env, args.true_reward)
        buffer = ReplayBuffer(min(args.buffer_size, int(args.total_timesteps)), env.spaces, args.seed).to(args.device)
        optimizer = build_optimizer(agent, "critic", args.learning_rate, args.critic_learning_rate)
        models = nn.ModuleList([dynamics, reward_model])
        model_optimizer = build_optimizer(models, "core", args.model_learning_rate, args.core_learning_rate)
        networks = {"agent": agent, "reward_scaler": reward_scaler, "dynamics": dynamics, "reward_model": reward_model}
        training_state = {"optimizer": optimizer, "model_optimizer": model_optimizer, "replay_buffer": buffer}
        final_weight = {"constant": 1.0, "linear": 0.1}[args.mix] if args.vg_weight is None else args.vg_weight

        for progress in run.iterate(networks, training_state):
            lr_scale = 1 - progress if args.anneal_lr else 1.0
            scale_learning_rates(optimizer, lr_scale * run.get_warmup_factor())
            scale_learning_rates(model_optimizer, lr_scale)
            rollout = collect_rollout(agent, env, args.num_steps)
            buffer.add(rollout)
            model_error = update_model_statistics(dynamics, reward_model, rollout)
            update_models(dynamics, reward_model, model_optimizer, buffer.sample(args.model_steps))
            rewards = reward_scaler(rollout.rewards, rollout.terminated | rollout.truncated)
            batch = compute_training_batch(agent, rollout, rewards, args.gamma, args.gae_lambda)
            g = compute_action_gradients(agent, dynamics, predict_rewards, reward_scaler.get_scale(), rollout, args)
            metrics = {"model/error": model_error, "vg/action_gradient_norm": g.double().norm(dim=-1).mean()}
            g = standardize_gradients(g.flatten(0, 1), agent.get_policy(batch.obs)[1].exp())
            metrics |= compare_gradients(agent, batch, g)
            weight = final_weight * (progress if args.mix == "linear" else 1)
            update_agent(agent, optimizer, batch, g, weight, lr_scale * args.ent_coef, args)
            run.log(metrics | {"vg/weight": weight} | compute_metrics(agent, batch, args.clip_coef))
            agent.normalize.update(rollout.obs)  # only now: the update must see the observations as the rollout did
        run.finish()
    return agent


def load(run_dir: str | Path, best: bool = False) -> Agent:
    """The last agent of a run, or the one with the best evaluation, on the CPU."""
    args, spaces, checkpoint = envs.read_run(__file__, Args, run_dir, best)
    agent = Agent(spaces, args)
    agent.load_state_dict(checkpoint["agent"])
    return agent


def load_model(run_dir: str | Path) -> Dynamics:
    """The dynamics model of a run, on the CPU."""
    args, spaces, checkpoint = envs.read_run(__file__, Args, run_dir)
    dynamics = LatentDynamics(Agent(spaces, args), args)
    dynamics.load_state_dict(checkpoint["dynamics"])
    return dynamics


def main() -> None:
    envs.main(__file__, Args, train)


if __name__ == "__main__":
    main()
