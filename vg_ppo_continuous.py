"""Value-gradient PPO (VG-PPO) for continuous actions.

PPO learns that an action was good from its correlation with the rewards that followed. A value gradient g = ∂Q/∂a says
in which direction the action should have moved, with far less noise. Each iteration collects a rollout, and then

1. fits a model of the next state, the reward and termination to a replay window;
2. fits two critics Q(s, a) on the model's reward and features, so that ∂Q/∂a passes through the model;
3. corrects ∂Q/∂a by a scan backwards through the model, as far as the model is accurate, and adds the policy gradient;
4. regresses the policy's mean onto μ + η g. For a Gaussian, this is PPO's objective with a KL penalty.

From "Long-Horizon Value Gradient Methods on Stiefel Manifold" (Ok, 2022): the model's orthogonal core, the scan, and
the sum of both gradients. vg_ppo_thesis.py has the algorithm as the thesis states it.
From the talk "Target-based Surrogates for Efficient Sequential Decision-making" (Vaswani): step 4.
Ours: critics on the model's features, the scan as a correction to ∂Q/∂a, and the rules for its λ and its weight.
The critics use Peng's Q(λ) ("Incremental Multi-Step Q-Learning", Peng and Williams, 1996), HL-Gauss ("Improving
Regression Performance with Distributional Losses", Imani and White, 2018) and the minimum of two estimates
("Addressing Function Approximation Error in Actor-Critic Methods", Fujimoto et al., 2018).

    python vg_ppo_continuous.py --env-id Walker2d-v4

New since ppo_continuous.py: the model, the replay buffer and Q in place of V. Gone: the ratio and the clip.
"""

import copy
import math
import re
import sys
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


@dataclass
class Args:
    """VG-PPO for continuous actions."""

    env_id: str = "Walker2d-v4"  # any Gymnasium id, my_module:MyEnv-v0 too
    env_kwargs: envs.EnvKwargs = field(default_factory=dict)  # arguments for the env's constructor
    seed: envs.Index = 1  # the same seed gives the same run
    total_timesteps: envs.Timesteps = 300_000  # environment steps, rounded down to whole rollouts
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

    num_envs: envs.Width = 8  # environments stepped side by side
    num_steps: envs.Size = 64  # steps of each environment in a rollout, and the most that the scan travels back
    buffer_size: envs.Size = 64_000  # the latest transitions, kept for replay
    anneal_lr: bool = True  # decay every learning rate linearly to 0
    gamma: envs.Fraction | None = None  # the discount γ: by default 1 − 1/150, and less under a short time limit
    noise_scale: envs.Positive = 1.0  # it multiplies the schedule of σ
    norm_obs: bool = True  # standardise observations by their running statistics

    model: Literal["stiefel-residual", "mlp"] = "stiefel-residual"  # whether the model has the orthogonal core
    model_width: envs.Width = 128  # the width of the model's MLP
    model_steps: envs.Count = 16  # gradient steps on the model in an iteration; the first 60 iterations take more
    model_learning_rate: envs.Positive = 2e-3  # Adam's step size for the model
    core_learning_rate: envs.Positive = 1e-3  # and for its core, whose noise a long product would multiply

    model_features: bool = True  # build the critics on the model's predictions and its hidden layer
    critic_width: envs.Width = 128  # the width of each critic
    critic_steps: envs.Count = 32  # gradient steps on the critics in an iteration
    critic_learning_rate: envs.Positive = 2e-3  # Adam's step size for the critics
    td_lambda: envs.Fraction | None = None  # λ of the critics' targets: by default, `Schedule` selects it

    value_gradient: bool = True  # without it, the policy gradient is used alone
    scan: bool = True  # correct ∂Q/∂a by the scan through the model
    true_reward: bool = False  # let the scan differentiate the env's own `differentiable_reward`
    max_growth: envs.Positive = 2.0  # how much the scan's gradient may grow in one step back
    pg_weight: envs.NonNegative = 1.0  # the weight of the policy gradient, beside a value gradient of unit size
    step_size: envs.Positive = 1.2  # η, in units of the first σ of the schedule
    actor_steps: envs.Count = 24  # gradient steps on the policy in an iteration
    learning_rate: envs.Positive = 1e-3  # Adam's step size for the policy


BATCH_SIZE, ACTOR_BATCH_SIZE, MINIBATCH_SIZE = 4096, 1024, 256  # the first two are the rollout plus replayed steps
MAX_CORE_SIZE = 256  # the core's cost is cubic in the observation's size, so a wider one gets the MLP alone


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


def build_mlp(input_size: int, output_size: int, output_gain: float, width: int = 64) -> nn.Sequential:
    """Two hidden layers. SiLU is as smooth as tanh, and several times cheaper on a CPU."""
    layers = [nn.Linear(input_size, width), nn.Linear(width, width), nn.Linear(width, output_size)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, output_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.SiLU(), layers[1], nn.SiLU(), layers[2])


class Agent(nn.Module):
    """A Gaussian policy N(μ(s), σ²) on normalised observations. σ follows a schedule."""

    def __init__(self, spaces: envs.Spaces, args: Args, width: int = 128) -> None:
        super().__init__()
        self.spaces, self.std = spaces, 0.0
        self.normalize = RunningMeanStd(spaces.obs_size, enabled=args.norm_obs)
        self.actor = build_mlp(spaces.obs_size, spaces.action_size, output_gain=0.01, width=width)

    def sample_actions(self, obs: Tensor) -> Tensor:
        mean = self.actor(obs)
        return mean + self.std * torch.randn(mean.shape).to(mean.device)

    def forward(self, raw_obs: Tensor) -> Tensor:
        """The mean action in the env's units, for flat observations in the env's units."""
        return self.spaces.to_env_units(self.actor(self.normalize(raw_obs)))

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


class GatedLayer(nn.Linear):
    """SiLU(W x) ⊙ (V x). Products of inputs, such as an action times a switch, are hard for an MLP to learn."""

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__(input_size, 2 * output_size)
        nn.init.orthogonal_(self.weight)
        self.bias = nn.Parameter(torch.tensor([0.0, 1.0]).repeat_interleave(output_size))

    def forward(self, inputs: Tensor) -> Tensor:
        features, gates = super().forward(inputs).chunk(2, -1)
        return F.silu(features) * gates


class Model(nn.Module):
    """s' = core(s, a) + MLP(s, a), on normalised observations. The MLP also predicts the reward and termination."""

    units: Tensor
    reward_mean: Tensor
    fit_count: Tensor

    def __init__(self, spaces: envs.Spaces, normalize: RunningMeanStd, args: Args) -> None:
        super().__init__()
        self.spaces, self.normalize, size = spaces, normalize, spaces.obs_size
        network = build_mlp(args.model_width, size + 2, output_gain=0.01, width=args.model_width)
        self.trunk = nn.Sequential(GatedLayer(size + spaces.action_size, args.model_width), *network[2:4])
        self.head = network[4]
        has_core = args.model == "stiefel-residual" and size <= MAX_CORE_SIZE
        self.core = StiefelCore(size, spaces.action_size) if has_core else None
        self.register_buffer("units", torch.zeros(size + 1))  # the typical sizes of s' − s and of r − `reward_mean`
        self.register_buffer("reward_mean", torch.tensor(0.0))
        self.register_buffer("fit_count", torch.tensor(0))

    def forward(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The hidden layer, the core's s' − s, and the MLP's (s' − s, r, termination logit), in `units`."""
        actions = self.spaces.clip(actions)
        hidden = self.trunk(torch.cat([obs, actions], -1))
        core_delta = (self.core(obs, actions) - obs) / self.units[:-1] if self.core else torch.zeros_like(obs)
        return hidden, core_delta, self.head(hidden)

    def step(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next observation, the raw reward and the probability of termination."""
        _, core_delta, outputs = self(obs, actions)
        next_obs = obs + self.units[:-1] * (core_delta + outputs[..., :-2])
        return next_obs, self.decode_rewards(outputs), outputs[..., -1].sigmoid()

    def decode_rewards(self, outputs: Tensor) -> Tensor:
        return self.reward_mean + self.units[-1] * outputs[..., -2]

    def compute_targets(self, batch: Rollout) -> Tensor:
        """Move `units` towards the batch's, and return its (s' − s, r) in them."""
        rate = max(0.05, 1 / self.fit_count.add_(1).item())
        self.reward_mean.lerp_(batch.rewards.mean(), rate)
        targets = torch.dstack([batch.next_obs - batch.obs, batch.rewards - self.reward_mean])
        sizes = targets.square().mean((0, 1)).sqrt()
        self.units.lerp_(torch.cat([sizes[:-1].clamp(min=0.01), sizes[-1:] + 1e-20]), rate)
        return targets / self.units

    def compute_loss(self, obs: Tensor, actions: Tensor, targets: Tensor, terminated: Tensor) -> Tensor:
        """The losses are linear in large errors, such as those of contacts. The core's nearly ignores rare ones."""
        _, core_delta, outputs = self(obs, actions)
        core_errors = core_delta - targets[:, :-1]
        state_errors = core_errors.detach() + outputs[:, :-2]  # detached: the MLP fits only the core's residual
        state_loss = (core_errors.square() + 0.01).sqrt().mean() + (state_errors.square() + 1).sqrt().mean()
        reward_loss = ((outputs[:, -2] - targets[:, -1]).square() + 1).sqrt().mean()
        return state_loss + 0.6 * reward_loss + F.binary_cross_entropy_with_logits(outputs[:, -1], terminated.float())

    @torch.no_grad()
    def predict(self, obs: Any, action: Any) -> np.ndarray:
        """The mean next observation, flat, for the env's observation and action or for a batch of them."""
        raw_obs = torch.as_tensor(self.spaces.flatten(obs))
        states, actions = self.normalize(raw_obs), torch.as_tensor(self.spaces.to_policy_units(action)).float()
        return (raw_obs + self.normalize.std * (self.step(states, actions)[0] - states)).numpy()


class Critics(nn.Module):
    """Two estimates of Q. Each is the model's reward plus the mean of a histogram over `edges`."""

    edges: Tensor

    def __init__(self, spaces: envs.Spaces, args: Args, bin_count: int = 51) -> None:
        super().__init__()
        self.uses_model, width = args.model_features, args.critic_width
        feature_size = spaces.obs_size + spaces.action_size + self.uses_model * (spaces.obs_size + args.model_width)
        self.heads = nn.ModuleList()
        for _ in range(2):
            first, second, last = build_mlp(feature_size, bin_count, output_gain=0.01, width=width)[::2]
            layers = first, nn.LayerNorm(width), nn.ReLU(), second, nn.LayerNorm(width), nn.ReLU(), last
            self.heads.append(nn.Sequential(*layers))
        self.register_buffer("edges", torch.zeros(bin_count + 1))

    def compute_features(self, agent: Agent, model: Model, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The features: s, a − μ(s), the model's s' − s and its hidden layer. Then the model's reward."""
        features = [obs, 2 * (agent.spaces.clip(actions) - agent.spaces.clip(agent.actor(obs)))]
        if not self.uses_model:
            return torch.cat(features, -1), torch.zeros_like(obs[..., 0])
        hidden, core_delta, outputs = model(obs, actions)
        features += [core_delta + outputs[..., :-2], 0.5 * F.layer_norm(hidden, hidden.shape[-1:])]
        return torch.cat(features, -1), model.decode_rewards(outputs)

    def forward(self, features: Tensor, rewards: Tensor) -> Tensor:
        """[2, ...]: both estimates."""
        centers = (self.edges[1:] + self.edges[:-1]) / 2
        return rewards + torch.stack([head(features).softmax(-1) @ centers for head in self.heads])

    def update_edges(self, targets: Tensor) -> None:
        """Widen the range at once to cover `targets`, or narrow it slowly. So the bins suit rewards in any units."""
        low, high = targets.aminmax()
        margin = 0.1 * (high - low) + 1e-3 * high.abs() + 1e-20
        low, high = low - margin, high + margin
        low, high = low.minimum(self.edges[0].lerp(low, 0.05)), high.maximum(self.edges[-1].lerp(high, 0.05))
        self.edges.copy_(torch.linspace(low, high, len(self.edges)))

    def compute_loss(self, features: Tensor, histograms: Tensor) -> Tensor:
        return torch.stack([F.cross_entropy(head(features), histograms) for head in self.heads]).sum()


class Averaged[Network: nn.Module](nn.Module):
    """A network that is trained, and a less noisy moving average of its weights, which the other steps use."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.average = network, copy.deepcopy(network).requires_grad_(False)

    def fit(self, losses: Iterable[Tensor]) -> Tensor:
        """Update the average after each step of `losses`. Returns the last loss."""
        tensors = [[x for x in net.state_dict().values() if x.dtype == torch.float32] for net in self.children()]
        update_average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
        for loss in losses:  # noqa: B007
            update_average(tensors[1], tensors[0], None)
        return loss


class Schedule(nn.Module):
    """The rules that adapt γ, the critics' λ, η and σ to a task."""

    step_count: Tensor
    noise_factor: Tensor

    def __init__(self, env: envs.VectorEnv, gamma: float | None) -> None:
        super().__init__()
        self.episode_length = min(env.max_episode_steps or 1000, 1000)
        # A horizon beyond the time limit would bootstrap from states that no episode reaches.
        self.gamma = 1 - 1 / min(max(0.4 * self.episode_length, 20), 150) if gamma is None else gamma
        self.base_std = max(env.action_size, 3) ** -0.5  # the noise has a norm of about 1, for any number of actions
        self.register_buffer("step_count", torch.tensor(0))
        self.register_buffer("noise_factor", torch.tensor(1.0))

    def select_td_lambda_and_step_scale(self, batch: Rollout) -> tuple[float, float]:
        """A long trace carries a failure back quickly, but adds noise and the bias of older policies. A failure with
        no termination, such as turning over, can become a local optimum: so long traces and short steps come first."""
        if batch.terminated.any():
            return 0.9, 1.0
        fraction = np.interp(int(self.step_count) / self.episode_length, [30, 120], [0, 1]).item()  # by episode count
        return 0.95 - 0.35 * fraction, 0.5 + 0.5 * fraction

    def select_initial_std(self, confidence: Tensor) -> float:
        """The σ that then decays over the run. A confident scan needs less noise than the critics do."""
        return (self.base_std * self.noise_factor * (1 - 0.6 * confidence)).item()

    @torch.no_grad()
    def update_noise_factor(self, model: Model, actor: Callable[[Tensor], Tensor], obs: Tensor) -> None:
        """Lower σ until its cost in reward, which grows as σ², is within the spread of the rewards over the states."""
        mean = actor(obs)
        noise = self.base_std * torch.randn(mean.shape).to(mean.device)
        rewards, *noisy_rewards = (model.step(obs, actions)[1] for actions in (mean, mean + noise, mean - noise))
        cost = (rewards - torch.stack(noisy_rewards)).mean().clamp(min=1e-30)
        self.noise_factor.copy_((rewards.std(correction=0) / cost).sqrt().clamp(0.3, 1))


class ScanWeight(nn.Module):
    """The weight w of the scan's correction c: 3 times the slope of a running regression, within [0, 1].

    If c is right, an action's deviation from the mean changes the return by c · (a − μ) more than Q expects. So Q's
    error is regressed on that product. On an unstable system, even an accurate model fails this test.
    """

    moments: Tensor
    confidence: Tensor  # near 1 where w is 1 and the scan reaches far back

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(2))
        self.register_buffer("confidence", torch.tensor(0.0))

    def forward(self, predicted_errors: Tensor, errors: Tensor, is_synchronous: bool = False) -> float:
        """Both are [num_steps, num_envs]. Synchronous envs share Q's bias at each step, which would skew the slope."""
        errors = errors - (errors.mean(1, keepdim=True) if is_synchronous else errors.mean())
        moments = torch.stack([(errors * predicted_errors).mean(), predicted_errors.square().mean()])
        self.moments.lerp_(moments / (moments[1] + errors.square().mean() + 1e-30), 0.1)  # no batch can dominate
        return (3 * self.moments[0] / (self.moments[1] + 1e-30)).clamp(0, 1).item()


class Rollout(NamedTuple):
    """Whole transitions, each field [num_steps, num_envs, ...]. Observations and rewards are raw; actions unclipped."""

    obs: Tensor
    actions: Tensor
    next_obs: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor


class ReplayBuffer(nn.Module):
    """The latest sequences of `num_steps` transitions, in a ring buffer."""

    sequences: Tensor
    count: Tensor
    origin: Tensor

    def __init__(self, capacity: int, num_steps: int, spaces: envs.Spaces) -> None:
        super().__init__()
        self.widths = [spaces.obs_size, spaces.action_size, spaces.obs_size, 1, 1, 1]
        self.register_buffer("sequences", torch.zeros(num_steps, capacity, sum(self.widths)))
        self.register_buffer("count", torch.tensor(0))
        # Observations are stored relative to the first one, so that float32 holds them at any offset.
        self.register_buffer("origin", torch.zeros(spaces.obs_size, dtype=torch.float64))

    def add(self, rollout: Rollout) -> None:
        if self.count == 0:
            self.origin.copy_(rollout.obs[0, 0])
        rollout = rollout._replace(obs=rollout.obs - self.origin, next_obs=rollout.next_obs - self.origin)
        sequences = torch.dstack([column.float() for column in rollout])
        self.sequences[:, (int(self.count) + torch.arange(sequences.shape[1])) % self.sequences.shape[1]] = sequences
        self.count += sequences.shape[1]

    def sample(self, latest_count: int, batch_size: int, normalize: RunningMeanStd) -> Rollout:
        """The latest sequences, then random ones up to `batch_size` transitions. Observations are normalised."""
        (num_steps, capacity, _), count = self.sequences.shape, int(self.count)
        replayed = torch.randint(min(count, capacity), (max(batch_size // num_steps - latest_count, latest_count),))
        indices = torch.cat([torch.arange(count - latest_count, count) % capacity, replayed])
        obs, actions, next_obs, *scalars = self.sequences[:, indices].split(self.widths, -1)
        rewards, terminated, truncated = (column[..., 0] for column in scalars)
        obs, next_obs = normalize(self.origin + obs), normalize(self.origin + next_obs)
        return Rollout(obs, actions, next_obs, rewards, terminated > 0, truncated > 0)

    def sample_obs(self, count: int) -> Tensor:
        """[num_steps, count, obs_size]: raw observations, each from a sequence of its own."""
        num_steps, capacity, _ = self.sequences.shape
        indices = torch.randint(min(int(self.count), capacity), (num_steps, count))
        return self.origin + self.sequences[torch.arange(num_steps)[:, None], indices, : len(self.origin)]


def build_adam(network: nn.Module, rate: float, core_rate: float = 0.0) -> torch.optim.Adam:
    """The parameters of a Stiefel core are the second group."""
    groups: list[dict] = [{"params": [], "lr": lr, "initial_lr": lr} for lr in (rate, core_rate)]
    for name, parameter in network.named_parameters():
        groups[name.startswith("core.")]["params"].append(parameter)
    return torch.optim.Adam(groups, betas=(0.9, 0.995), fused=True)


def scale_learning_rates(optimizer: torch.optim.Optimizer, lr_scale: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr_scale * group["initial_lr"]


def clip_by_norm(vectors: Tensor, max_norm: Tensor) -> Tensor:
    """Shorten the vectors [..., size] that are longer than `max_norm` [..., 1]."""
    return vectors * (max_norm / (vectors.norm(dim=-1, keepdim=True) + 1e-20)).clamp(max=1)


def compute_bound_penalty(mean: Tensor, spaces: envs.Spaces) -> Tensor:
    """(|μ| − 1)₊², averaged. Outside the bounds the env clips all actions alike, so nothing else brings μ back."""
    return F.mse_loss(mean, spaces.clip(mean.detach()))  # detached: the nearest valid action is a fixed target


def compute_lambdas(dones: Tensor, lam: float, chunk_length: int) -> Tensor:
    """λ_t [num_steps, num_envs]: `lam`, but 0 where an episode, a chunk or the rollout ends."""
    lambdas = lam * ~dones
    lambdas[chunk_length - 1 :: chunk_length] = lambdas[-1] = 0
    return lambdas


def compute_lambda_returns(
    rewards: Tensor, next_values: Tensor, terminated: Tensor, lambdas: Tensor, gamma: float
) -> Tensor:
    """G_t = r_t + γ (1 − terminated) [ (1 − λ_t) V(s_t+1) + λ_t G_t+1 ]. Every tensor is [num_steps, num_envs]."""
    discounts, returns = gamma * ~terminated, [torch.zeros_like(rewards[0])]
    one_step_terms = rewards + discounts * (1 - lambdas) * next_values
    for term, decay in zip(one_step_terms.flip(0), (discounts * lambdas).flip(0), strict=True):
        returns.append(term + decay * returns[-1])
    return torch.stack(returns[1:]).flip(0)


def shrink_weights(layer: Any, threshold: float) -> None:
    """The proximal step of an L1 penalty."""
    layer.weight.copy_(F.softshrink(layer.weight, threshold))


def compute_histograms(values: Tensor, edges: Tensor) -> Tensor:
    """HL-Gauss: the mass in each bin of a Gaussian around each value, 0.75 bins wide. [...] -> [..., bins]."""
    std = 0.75 * (edges[1] - edges[0])
    histograms = torch.special.ndtr((edges - values.clamp(edges[1], edges[-2])[..., None]) / std).diff()
    return histograms / histograms.sum(-1, keepdim=True)


@torch.enable_grad()
def backpropagate_action_gradients(
    step_model: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    q_obs_gradients: Tensor,
    lambdas: Tensor,
    gamma: float,
    horizon: int,
    max_growth: float,
) -> Tensor:
    """The scan (eqs. 3.6 and 3.7): ∂B_t/∂a [num_steps, num_envs, actions] along the observed `inputs` (s, a).

    `step_model` gives (ŝ', r̂). With the one-step estimate B_t = r̂ + γ p_t+1 · ŝ', the gradient in the state is

        p_t = (1 − λ_t) ∂Q/∂s + λ_t ∂B_t/∂s

    Each pass updates every p_t at once, and so carries the rewards one step further back, up to `horizon` steps.
    """
    inputs = [x.detach().requires_grad_() for x in inputs]  # detached: the leaves of a new graph
    outputs, state_gradients = step_model(*inputs), q_obs_gradients
    for _ in range(horizon):
        next_gradients = F.pad(state_gradients[1:], (0, 0, 0, 0, 0, 1))
        grad_outputs = gamma * next_gradients, torch.ones_like(outputs[1])
        obs_gradients, action_gradients = torch.autograd.grad(outputs, inputs, grad_outputs, retain_graph=True)
        max_norms = max_growth * torch.maximum(next_gradients.norm(dim=-1), q_obs_gradients.norm(dim=-1))
        state_gradients = clip_by_norm(q_obs_gradients.lerp(obs_gradients, lambdas[..., None]), max_norms[..., None])
    return action_gradients


@torch.enable_grad()
def differentiate_q(compute_q: Callable[[Tensor, Tensor], Tensor], obs: Tensor, actions: Tensor) -> Sequence[Tensor]:
    """Q, ∂Q/∂s and ∂Q/∂a, for the mean of the estimates [2, ...] that `compute_q` gives."""
    inputs = obs.detach().requires_grad_(), actions.detach().requires_grad_()  # detached: the leaves of a new graph
    values = compute_q(*inputs).mean(0)
    return values.detach(), *torch.autograd.grad(values.sum(), inputs)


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


def take_steps(
    optimizer: torch.optim.Adam, compute_loss: Callable[..., Tensor], columns: Sequence[Tensor], count: int
) -> Iterator[Tensor]:
    """Step on `count` random minibatches of `columns` [num_steps, sequences, ...], and yield each loss."""
    columns = [column.flatten(0, 1) for column in columns]
    for indices in torch.randint(len(columns[0]), (count, MINIBATCH_SIZE)).to(columns[0].device):
        optimizer.zero_grad()
        with torch.enable_grad():
            (loss := compute_loss(*(column.index_select(0, indices) for column in columns))).backward()
        optimizer.step()
        yield loss


class Learner(nn.Module):
    """Steps 1 to 4. Every tensor of a batch is [num_steps, sequences, ...], with the rollout first."""

    def __init__(self, agent: Agent, env: envs.VectorEnv, args: Args) -> None:
        super().__init__()
        self.agent, self.env, self.args = agent, env, args
        self.dynamics = Averaged(Model(env.spaces, agent.normalize, args))
        self.critics = Averaged(Critics(env.spaces, args))
        self.schedule, self.scan_weight = Schedule(env, args.gamma), ScanWeight()
        self.true_reward = env.get_true_reward() if args.true_reward else None
        self.to(args.device)
        model, critics = self.dynamics.network, self.critics.network
        self.optimizers = {
            "model_optimizer": build_adam(model, args.model_learning_rate, args.core_learning_rate),
            "critic_optimizer": build_adam(critics, args.critic_learning_rate),
            "actor_optimizer": build_adam(agent, args.learning_rate),
        }

    def compute_q(self, obs: Tensor, actions: Tensor) -> Tensor:
        """[2, ...]: the estimates of both averaged critics."""
        critics = self.critics.average
        return critics(*critics.compute_features(self.agent, self.dynamics.average, obs, actions))

    @torch.no_grad()
    def update_model(self, batch: Rollout) -> Iterator[Tensor]:
        """Step 1. While there are few data, it takes more and larger steps, and favours a sparse first layer."""
        model, optimizer = self.dynamics.network, self.optimizers["model_optimizer"]
        columns = batch.obs, batch.actions, model.compute_targets(batch), batch.terminated
        warmup = min(1, 10 / int(model.fit_count))
        step_count = int(self.args.model_steps * max(1, 60 / int(model.fit_count)))
        optimizer.param_groups[0]["lr"] *= 1 + 2 * warmup
        for loss in take_steps(optimizer, model.compute_loss, columns, step_count):
            stiefel.fold(model)
            shrink_weights(model.trunk[0], 0.1 * warmup * optimizer.param_groups[0]["lr"])
            yield loss

    @torch.no_grad()
    def update_critics(self, batch: Rollout, lam: float) -> tuple[Tensor, Tensor, Tensor]:
        """Step 2. Returns the loss, V(s') and Peng's Q(λ) returns."""
        args, critics = self.args, self.critics.network
        next_values = self.compute_q(batch.next_obs, self.agent.sample_actions(batch.next_obs)).amin(0)
        lambdas = compute_lambdas(batch.terminated | batch.truncated, lam, args.num_steps)
        returns = compute_lambda_returns(batch.rewards, next_values, batch.terminated, lambdas, self.schedule.gamma)
        features, rewards = critics.compute_features(self.agent, self.dynamics.average, batch.obs, batch.actions)
        critics.update_edges(returns - rewards)
        columns = features, compute_histograms(returns - rewards, critics.edges)
        losses = take_steps(self.optimizers["critic_optimizer"], critics.compute_loss, columns, args.critic_steps)
        return self.critics.fit(losses), next_values, returns

    def run_scan(self, raw_rollout: Rollout, rollout: Rollout, next_values: Tensor) -> tuple[Tensor, Tensor, dict]:
        """The scan's action gradients on the latest rollout, their weights w · λ_t against ∂Q/∂a, and metrics."""
        args, model, gamma = self.args, self.dynamics.average, self.schedule.gamma
        inputs = rollout.obs, rollout.actions
        errors = ((model.step(*inputs)[0] - rollout.next_obs) / model.units[:-1]).square().mean(-1)
        accuracies = (-(errors / 0.03).square()).exp().nan_to_num()  # a diverged model is reported by its metrics
        continues = compute_lambdas(rollout.terminated | rollout.truncated, 1.0, args.num_steps)
        lambdas = continues * accuracies
        accuracy = (lambdas.sum() / continues.sum().clamp(min=1)).item()
        horizon = min(args.num_steps, math.ceil(3 / (1.001 - accuracy)))  # further back, the product of λ is below e⁻³

        def step_model(obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
            next_obs, rewards, termination_probs = model.step(obs, actions)
            if self.true_reward:
                # Detached: each difference is 0, and carries the gradient from the normalised state to the raw one.
                raw_obs = raw_rollout.obs + self.agent.normalize.std * (obs - obs.detach())
                raw_next_obs = raw_rollout.next_obs + self.agent.normalize.std * (next_obs - next_obs.detach())
                rewards = self.true_reward(raw_obs.float(), actions, raw_next_obs.float())
            return next_obs, rewards - gamma * next_values * termination_probs

        values, q_obs, q_actions = differentiate_q(self.compute_q, *inputs)
        gradients = backpropagate_action_gradients(step_model, inputs, q_obs, lambdas, gamma, horizon, args.max_growth)
        returns = compute_lambda_returns(rollout.rewards, next_values, rollout.terminated, continues, gamma)
        deviations = self.agent.spaces.clip(rollout.actions) - self.agent.actor(rollout.obs)
        predicted_errors = lambdas * ((gradients - q_actions) * deviations).sum(-1)
        weight = self.scan_weight(predicted_errors, returns - values, args.num_envs > 1 and not self.env.is_staggered)
        self.scan_weight.confidence.fill_(weight * accuracy**16)
        metrics = {"model/error": errors.mean(), "vg/weight": weight, "vg/lambda": accuracy}
        return gradients, weight * lambdas[..., None], metrics

    def compute_policy_gradients(self, rollout: Rollout, returns: Tensor) -> Tensor:
        """A · ε for each step, with the advantages A standardised and ε = (a − μ) / σ."""
        mean = self.agent.actor(rollout.obs)
        advantages = returns - self.compute_q(rollout.obs, mean).mean(0)
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-20)
        return advantages[..., None] * (rollout.actions - mean) / self.agent.std

    @torch.no_grad()
    def compute_action_gradients(
        self, obs: Tensor, raw_rollout: Rollout, batch: Rollout, next_values: Tensor, returns: Tensor
    ) -> tuple[Tensor, dict]:
        """Step 3, at `obs`: the rollout's states, then replayed ones, which get ∂Q/∂a alone."""
        args, n, metrics = self.args, self.args.num_envs, envs.Metrics()
        rollout = Rollout(*(column[:, :n] for column in batch))
        *_, gradients = differentiate_q(self.compute_q, obs, self.agent.sample_actions(obs))
        if args.scan and args.value_gradient:
            scan_gradients, weights, metrics = self.run_scan(raw_rollout, rollout, next_values[:, :n])
            gradients[:, :n].lerp_(scan_gradients, weights)
            gradients[:, n:] *= 1 - self.scan_weight.confidence
        gradients = clip_by_norm(gradients, 5 * gradients.norm(dim=-1).mean())
        gradients *= args.value_gradient / (gradients.square().mean().sqrt() + 1e-20)
        pg_weight = args.pg_weight * (1 - self.scan_weight.confidence.clamp(max=0.5))  # it corrects the model's bias
        gradients[:, :n] += pg_weight * self.compute_policy_gradients(rollout, returns[:, :n])
        return gradients, metrics

    @torch.no_grad()
    def update_policy(self, obs: Tensor, gradients: Tensor, step_size: float, lr_scale: float) -> Tensor:
        """Step 4: minimise ‖μ_θ − (μ + η g)‖², with penalties on large and on out-of-range means."""
        actor, spaces = self.agent.actor, self.agent.spaces

        def compute_loss(obs: Tensor, targets: Tensor) -> Tensor:
            mean = actor(obs)
            penalty = 3 * compute_bound_penalty(mean, spaces) + 0.03 * lr_scale * mean.square().mean()
            return F.mse_loss(mean, targets) + step_size * penalty

        columns = obs, actor(obs) + step_size * gradients
        *_, loss = take_steps(self.optimizers["actor_optimizer"], compute_loss, columns, self.args.actor_steps)
        shrink_weights(actor[0], 0.01 * lr_scale * min(1, 5000 / int(self.schedule.step_count)))
        return loss


def train(args: Args, callback: envs.Callback | None = None) -> Agent:
    with envs.Run(__file__, args, callback) as run:
        run.reject_unused("--model mlp", "core_learning_rate", when=args.model == "mlp")
        run.reject_unused("--no-scan", "max_growth", "true_reward", when=not args.scan)
        run.reject_unused("--no-value-gradient", "scan", "max_growth", "true_reward", when=not args.value_gradient)
        env = run.make_env(args.num_steps, floats_per_step=4096)
        env.check_storage(args.buffer_size, "--buffer-size")
        agent = Agent(env.spaces, args)
        learner = Learner(agent, env, args)
        schedule = learner.schedule
        capacity = max(min(args.buffer_size, int(args.total_timesteps)) // args.num_steps, args.num_envs)
        buffer = ReplayBuffer(capacity, args.num_steps, env.spaces).to(args.device)

        for progress in run.iterate(dict(learner.named_children()), learner.optimizers | {"replay_buffer": buffer}):
            lr_scale = 1 - progress if args.anneal_lr else 1.0
            for optimizer in learner.optimizers.values():
                scale_learning_rates(optimizer, lr_scale * run.get_warmup_factor())
            # A scan that is nearly exact overshoots with a full step, and needs a model that keeps learning.
            excess_confidence = max(0, learner.scan_weight.confidence.item() - 0.5)
            scale_learning_rates(learner.optimizers["model_optimizer"], max(lr_scale, excess_confidence))
            initial_std = args.noise_scale * schedule.select_initial_std(learner.scan_weight.confidence)
            agent.std = initial_std * 0.375**progress
            rollout = collect_rollout(agent, env, args.num_steps)
            buffer.add(rollout)
            schedule.step_count += rollout.rewards.numel()
            agent.normalize.update(rollout.obs)
            batch = buffer.sample(args.num_envs, BATCH_SIZE, agent.normalize)
            model_loss = learner.dynamics.fit(learner.update_model(batch))
            td_lambda, step_scale = schedule.select_td_lambda_and_step_scale(batch)
            td_lambda = td_lambda if args.td_lambda is None else args.td_lambda
            value_loss, next_values, returns = learner.update_critics(batch, td_lambda)
            replayed_obs = buffer.sample_obs(max(0, ACTOR_BATCH_SIZE // args.num_steps - args.num_envs))
            obs = agent.normalize(torch.cat([rollout.obs, replayed_obs], 1))
            gradients, metrics = learner.compute_action_gradients(obs, rollout, batch, next_values, returns)
            schedule.update_noise_factor(learner.dynamics.average, agent.actor, batch.obs[:, : args.num_envs])
            step_size = (1 - excess_confidence) * step_scale * args.step_size * initial_std
            policy_loss = learner.update_policy(obs, gradients, step_size, lr_scale)
            metrics |= {"losses/model_loss": model_loss, "losses/value_loss": value_loss}
            run.log(metrics | {"losses/policy_loss": policy_loss, "charts/noise_std": agent.std})
        run.finish()
    return agent


def load(run_dir: str | Path, best: bool = False) -> Agent:
    """The last agent of a run, or the one with the best evaluation, on the CPU. It also takes vg_ppo_thesis.py's."""
    is_thesis_run = envs.read_config(Path(run_dir).expanduser())["script"] == "vg_ppo_thesis"
    args, spaces, checkpoint = envs.read_run(None if is_thesis_run else __file__, Args, run_dir, best)
    agent = Agent(spaces, args, width=64) if is_thesis_run else Agent(spaces, args)
    agent.load_state_dict({name: checkpoint["agent"][name] for name in agent.state_dict()})
    return agent


def load_model(run_dir: str | Path) -> Model:
    """The dynamics model of a run, on the CPU."""
    args, spaces, checkpoint = envs.read_run(__file__, Args, run_dir)
    dynamics = Averaged(Model(spaces, RunningMeanStd(spaces.obs_size, enabled=args.norm_obs), args))
    dynamics.load_state_dict(checkpoint["dynamics"])
    return dynamics.network


def main() -> None:
    thesis_flags = r"--(no.)?(mix|vg.weight|vg.lambda|chunk.length|policy.path|update.epochs|num.minibatches|gae.lambda"
    thesis_flags += r"|clip.coef|ent.coef|init.log.std|max.grad.norm)\b|--model[ =]stiefel(?!-)"
    if match := re.search(thesis_flags, " ".join(sys.argv[1:])):
        sys.exit(f"error: {match[0]} is a flag of vg_ppo_thesis.py: run that script with the same flags")
    envs.main(__file__, Args, train)


if __name__ == "__main__":
    main()
