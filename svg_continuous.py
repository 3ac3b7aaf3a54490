"""Stochastic value gradients, SVG(H) and SVG(∞), for continuous actions.

Write each action and each next state of an observed trajectory as a function of what came before, plus noise:

    ã_t = μ_θ(s̃_t) + σ_θ ε_t        s̃_t+1 = f(s̃_t, ã_t) + σ_f ξ_t

Choose the noise so that these reproduce exactly what happened. The return is then one differentiable graph, whose
values are observed and whose gradients come from the learned model f, and the policy maximises it by backpropagation.
SVG(H) bootstraps from a critic after H steps. SVG(∞) continues to the end of the episode.

Papers: "Learning Continuous Control Policies by Stochastic Value Gradients" (Heess et al., 2015), in the form of
Algorithm 3 of "Long-Horizon Value Gradient Methods on Stiefel Manifold" (Ok, 2022), whose equation numbers these are.

    python svg_continuous.py --env-id Reacher-v5

New since ppo_continuous.py: the models and their replay buffer, and the graph. Gone: the log-trick, and the epochs.
"""

from collections.abc import Callable, Iterable, Iterator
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
    """SVG(H) and SVG(inf) for continuous actions."""

    env_id: str = "Reacher-v5"  # any Gymnasium id, my_module:MyEnv-v0 too
    env_kwargs: envs.EnvKwargs = field(default_factory=dict)  # arguments for the env's constructor
    seed: envs.Index = 1  # the same seed gives the same run
    total_timesteps: envs.Timesteps = 100_000  # environment steps, rounded down to whole rollouts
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

    horizon: envs.Size | Literal["inf"] = 5  # H: the steps that a gradient travels back
    num_envs: envs.Width = 32  # environments stepped side by side
    num_steps: envs.Size | None = None  # steps of each environment in a rollout: H, or for inf the time limit
    learning_rate: envs.Positive = 3e-3  # Adam's step size for the policy
    critic_learning_rate: envs.Positive = 3e-3  # and for the critic
    critic_steps: envs.Count = 4  # gradient steps on the critic after each rollout
    anneal_lr: bool = True  # decay every learning rate linearly to 0
    max_grad_norm: envs.NonNegative = 0.5  # the limit on the policy's gradient; 0 turns it off
    gamma: envs.Fraction = 0.99  # the discount γ
    init_log_std: envs.LogStd = -0.5  # log σ of the policy at the start
    norm_obs: bool = True  # standardise observations by their running statistics

    model: Literal["stiefel", "stiefel-residual", "mlp", "gru"] = "stiefel-residual"  # the dynamics model
    model_steps: envs.Count = 4  # gradient steps on the models after each rollout, of 256 samples each
    model_learning_rate: envs.Positive = 2e-3  # Adam's step size for the models
    core_learning_rate: envs.Positive = 1e-3  # and for the dynamics' core, whose noise a long product would multiply
    buffer_size: envs.Size = 50_000  # the latest transitions, kept for fitting the models
    true_reward: bool = False  # differentiate the env's own `differentiable_reward`, as the thesis does
    policy_path: bool = True  # let the gradient pass through later actions too; the thesis cuts that path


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


class GatedCore(nn.Module):
    """A GRU cell on the task's state: s' = z ⊙ s + (1 − z) ⊙ candidate(r ⊙ s, a), with no tanh to bound it."""

    def __init__(self, state_size: int, action_size: int) -> None:
        super().__init__()
        self.gates = nn.Linear(state_size + action_size, 2 * state_size)
        self.candidate = build_mlp(state_size + action_size, state_size, output_gain=0.01, width=128)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        update_gate, reset_gate = self.gates(torch.cat([states, actions], -1)).sigmoid().chunk(2, -1)
        return torch.lerp(self.candidate(torch.cat([reset_gate * states, actions], -1)), states, update_gate)


CORES = {"stiefel": StiefelCore, "stiefel-residual": StiefelCore, "gru": GatedCore}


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


def reparameterize(sample: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """x̃ = μ + σ ε (section 2.4.1): a sample that was drawn, as a function of the Gaussian that it came from."""
    std = log_std.exp()
    return mean + std * ((sample - mean) / std).detach()  # detached: ε is independent of μ and σ


def unroll_graph(
    policy: Callable[[Tensor], tuple[Tensor, Tensor]],
    model: Callable[[Tensor, Tensor], Tensor],
    transitions: Transitions,
    lambdas: Tensor,
) -> Transitions:
    """The observed (s, a, s'), each [num_steps, num_envs, ...], rebuilt as one graph with the same values (eq. 2.15).

    `policy` gives μ and log σ, and `model` gives f. After a step whose λ_t is 0, the graph restarts.
    """
    steps = []
    next_state, is_connected = transitions[0][0], torch.zeros_like(lambdas[0], dtype=torch.bool)
    for observed_state, observed_action, observed_next_state, lam in zip(*transitions, lambdas, strict=True):
        state = torch.where(is_connected[:, None], next_state, observed_state)
        action = reparameterize(observed_action, *policy(state))
        mean = model(state, action)
        next_state = mean + (observed_next_state - mean).detach()  # detached: this is σ_f ξ, which is independent of θ
        steps.append((state, action, next_state))
        is_connected = lam > 0
    states, actions, next_states = (torch.stack(column) for column in zip(*steps, strict=True))
    return states, actions, next_states


def add_termination_gradient(rewards: Tensor, termination_probs: Tensor, next_values: Tensor, gamma: float) -> Tensor:
    """The same rewards, whose gradient includes that of `termination_probs`, weighted by −γ V(s')."""
    return rewards - gamma * next_values.detach() * (termination_probs - termination_probs.detach())  # detached: 0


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


@torch.no_grad()
def update_model_statistics(dynamics: Dynamics, reward_model: RewardTerminationModel, rollout: Rollout) -> Tensor:
    """Take the models' units from a rollout that they have not seen, and return the dynamics' squared error on it."""
    states, next_states = dynamics.encode(rollout.obs), dynamics.encode(rollout.next_obs)
    dynamics.delta_statistics.count.zero_()
    dynamics.delta_statistics.update(next_states - states)
    reward_model.statistics.update(rollout.rewards)
    return ((dynamics(states, rollout.actions) - next_states) / dynamics.get_unit()).square().mean()


def fit_models(
    dynamics: Dynamics, reward_model: RewardTerminationModel, optimizer: torch.optim.Adam, batches: Iterable[tuple]
) -> None:
    """One step on each batch from the replay buffer."""
    models = nn.ModuleList([dynamics, reward_model]).requires_grad_(True)
    for obs, actions, next_obs, rewards, terminated in batches:
        transitions = dynamics.encode(obs), actions, dynamics.encode(next_obs)
        loss = dynamics.compute_loss(*transitions) + reward_model.compute_loss(transitions, rewards, terminated)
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


def compute_objective(
    agent: Agent, dynamics: Dynamics, predict_rewards: Callable, reward_scale: float, rollout: Rollout, args: Args
) -> Tensor:
    """The return from every start of the graph, whose gradient is eqs. 2.14 and 2.16."""

    def policy(states: Tensor) -> tuple[Tensor, Tensor]:
        return agent.get_policy(states if args.policy_path else states.detach())  # detached: that cuts the path

    horizon = len(rollout.obs) if args.horizon == "inf" else args.horizon
    lambdas = compute_lambdas(rollout.terminated | rollout.truncated, 1.0, horizon)
    observed = agent.normalize(rollout.obs), rollout.actions, agent.normalize(rollout.next_obs)
    transitions = unroll_graph(policy, dynamics, observed, lambdas)
    (rewards, termination_probs), next_values = predict_rewards(transitions, rollout), agent.get_value(transitions[2])
    rewards = add_termination_gradient(rewards / reward_scale, termination_probs, next_values, args.gamma)
    returns = compute_lambda_returns(rewards, next_values, rollout.terminated, lambdas, args.gamma)
    is_start = lambdas.roll(1, 0) == 0  # the last λ is always 0, so step 0 is a start too
    return returns[is_start].sum() / returns.numel()


def update_policy(optimizer: torch.optim.Adam, loss: Tensor, max_grad_norm: float) -> Tensor:
    """Returns the gradient's norm. It is taken in float64, since an unconstrained model can overflow float32."""
    parameters = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    norm = nn.utils.get_total_norm([x.grad.double() for x in parameters if x.grad is not None])
    if max_grad_norm:
        nn.utils.clip_grads_with_norm_(parameters, max_grad_norm, norm)
    optimizer.step()
    return norm


def fit_critic(agent: Agent, optimizer: torch.optim.Adam, rollout: Rollout, rewards: Tensor, args: Args) -> Tensor:
    """Regress V on the observed returns, which bootstrap at the end of the rollout. Returns the last loss."""
    lambdas = compute_lambdas(rollout.terminated | rollout.truncated, 1.0, len(rewards))
    with torch.no_grad():
        obs, next_values = agent.normalize(rollout.obs), agent.get_value(agent.normalize(rollout.next_obs))
        returns = compute_lambda_returns(rewards, next_values, rollout.terminated, lambdas, args.gamma)
    for _ in range(args.critic_steps):
        take_step(optimizer, loss := F.mse_loss(agent.get_value(obs), returns))
    return loss


def train(args: Args, callback: envs.Callback | None = None) -> Agent:
    with envs.Run(__file__, args, callback) as run:
        if args.num_steps and args.horizon != "inf" and args.horizon > args.num_steps:
            raise envs.RunError(f"--horizon {args.horizon} is longer than --num-steps {args.num_steps}")
        run.reject_unused(f"--model {args.model}", "core_learning_rate", when=args.model == "mlp")
        env = run.make_env(args.num_steps or (None if args.horizon == "inf" else args.horizon), floats_per_step=8192)
        env.check_storage(args.buffer_size, "--buffer-size")
        agent = Agent(env.spaces, args).to(args.device)
        reward_scaler = RewardScaler(args.num_envs, args.gamma).to(args.device)
        dynamics = Dynamics(env.spaces, agent.normalize, args.model, env.obs_size).to(args.device)
        reward_model = RewardTerminationModel(env.spaces, env.obs_size).to(args.device)
        predict_rewards = build_reward_function(reward_model, agent.normalize, env, args.true_reward)
        buffer = ReplayBuffer(min(args.buffer_size, int(args.total_timesteps)), env.spaces, args.seed).to(args.device)
        models = nn.ModuleList([dynamics, reward_model])
        groups = build_optimizer(agent, "critic", args.learning_rate, args.critic_learning_rate).param_groups
        optimizers = {  # three, because the objective passes through the critic and the models but trains the policy
            "actor_optimizer": torch.optim.Adam(groups[:1], eps=1e-5, fused=True),
            "critic_optimizer": torch.optim.Adam(groups[1:], eps=1e-5, fused=True),
            "model_optimizer": build_optimizer(models, "core", args.model_learning_rate, args.core_learning_rate),
        }
        networks = {"agent": agent, "reward_scaler": reward_scaler, "dynamics": dynamics, "reward_model": reward_model}

        for progress in run.iterate(networks, optimizers | {"replay_buffer": buffer}):
            lr_scale = 1 - progress if args.anneal_lr else 1.0
            for optimizer in optimizers.values():
                scale_learning_rates(optimizer, lr_scale * run.get_warmup_factor())
            rollout = collect_rollout(agent, env, run.batch_size // args.num_envs)
            rewards = reward_scaler(rollout.rewards, rollout.terminated | rollout.truncated)
            buffer.add(rollout)
            model_error = update_model_statistics(dynamics, reward_model, rollout)
            fit_models(dynamics, reward_model, optimizers["model_optimizer"], buffer.sample(args.model_steps))
            objective = compute_objective(agent, dynamics, predict_rewards, reward_scaler.get_scale(), rollout, args)
            penalty = 0.1 * compute_bound_penalty(agent.get_policy(agent.normalize(rollout.obs))[0], env.spaces)
            gradient_norm = update_policy(optimizers["actor_optimizer"], penalty - objective, args.max_grad_norm)
            value_loss = fit_critic(agent, optimizers["critic_optimizer"], rollout, rewards, args)
            losses = {"losses/policy_loss": -objective, "losses/value_loss": value_loss}
            run.log(losses | {"model/error": model_error, "vg/value_gradient_norm": gradient_norm})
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
    dynamics = Dynamics(spaces, RunningMeanStd(spaces.obs_size, enabled=args.norm_obs), args.model, spaces.obs_size)
    dynamics.load_state_dict(checkpoint["dynamics"])
    return dynamics


def main() -> None:
    envs.main(__file__, Args, train)


if __name__ == "__main__":
    main()
