"""Stochastic surrogate optimisation (SSO) for online imitation learning.

Many losses have the form ℓ(f(θ)), where the gradient of ℓ is costly (here it needs the env and the expert) and the
model f is cheap. So take one gradient step on the model's outputs z, the targets, and then many cheap steps on θ:

    g(θ) = ⟨∇ℓ(z_t), f(θ) − z_t⟩ + ‖f(θ) − z_t‖² / (2η)

One step on g is gradient descent on ℓ. For a linear model, a squared loss and η = 1, minimising g is Newton's method.

Source: Algorithm 1 of the talk "Target-based Surrogates for Efficient Sequential Decision-making" (Vaswani), which
presents "Target-based Surrogates for Stochastic Optimization" (2023).

    python sso_imitation.py --env-id Hopper-v4

There is no reward in the loss: each round, the expert labels the states that were visited. `sso` and `armijo_descent`
do not depend on imitation, and can be copied for any model and loss.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import envs

if not hasattr(envs, "RunError"):
    raise ImportError(f"`import envs` loaded {envs.__file__ or envs.__path__}, not this project's envs.py")

Loss = Callable[[Tensor], Tensor]


@dataclass
class Args:
    """SSO for online imitation learning."""

    env_id: str = "Hopper-v4"  # any Gymnasium id, my_module:MyEnv-v0 too
    env_kwargs: envs.EnvKwargs = field(default_factory=dict)  # arguments for the env's constructor
    seed: envs.Index = 1  # the same seed gives the same run
    run_dir: str | None = None  # the run directory, where a run continues; by default a new one under runs/
    init_from: str | None = None  # start from the networks and statistics in this run directory
    num_threads: envs.Width = envs.CORE_COUNT  # cores for the simulator
    device: str = "cpu"  # cpu suits networks this small; or cuda
    track: bool = False  # also log to wandb
    log_info: list[str] = field(default_factory=list)  # keys of the env's info to log at the ends of episodes
    eval_episodes: envs.Count = 10  # episodes in an evaluation, which takes the most likely action
    eval_interval: envs.Index = 0  # also evaluate every so many iterations, and keep the best policy; 0 is never
    capture_video: bool = False  # record the first episode of the final evaluation

    expert: str | None = None  # the expert's PPO run directory; by default experts/<env-id> beside this script
    num_rounds: envs.Size = 50  # rounds, each on new steps alone
    num_envs: envs.Width = 10  # environments stepped side by side
    num_steps: envs.Size = 100  # steps of each environment in a round
    behaviour: Literal["learner", "expert"] = "learner"  # who acts
    learner: Literal["mlp", "linear"] = "mlp"  # the model f
    optimizer: Literal["sso", "sgd", "adam", "adagrad"] = "sso"  # all but sso step on the loss; sgd has a line search
    inner_steps: envs.Count = 100  # m: steps on θ in each round
    target_step: Literal["constant", "line-search", "adagrad"] = "line-search"  # how SSO sets η
    eta: envs.Positive = 1.0  # η if constant, a quarter of its first trial in the line search, its scale in Adagrad
    learning_rate: envs.Positive = 3e-3  # for the adam and adagrad optimisers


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


class Policy(nn.Module):
    """A deterministic policy: the model f, or the expert. Both normalise observations by the expert's statistics."""

    def __init__(self, spaces: envs.Spaces, linear: bool = False) -> None:
        super().__init__()
        self.spaces, self.normalize, sizes = (
            spaces,
            RunningMeanStd(spaces.obs_size),
            (spaces.obs_size, spaces.action_size),
        )
        self.actor = nn.Sequential(nn.Linear(*sizes)) if linear else build_mlp(*sizes, output_gain=0.01)

    def get_inputs(self, raw_obs: Tensor) -> Tensor:
        return self.normalize(raw_obs).where(self.normalize.count > 0, raw_obs.float())  # 0 after --no-norm-obs

    def get_actions(self, raw_obs: Tensor) -> Tensor:
        return self.spaces.clip(self.actor(self.get_inputs(raw_obs)))

    def forward(self, raw_obs: Tensor) -> Tensor:
        """The action in the env's units, for flat observations in the env's units."""
        return self.spaces.to_env_units(self.get_actions(raw_obs))

    def act(self, obs: Any) -> np.ndarray:
        """The env's action for the env's observation, or for a batch of them."""
        return self.spaces.act(self, obs)


def armijo_descent(objective: Callable[[], Tensor], parameters: list[Tensor], m: int, alpha: float) -> float:
    """m steps of gradient descent. Each tries 1.2 times the last step size α, and halves it until the objective falls
    by α ‖gradient‖² / 2. Returns the last α."""
    value = objective()
    for _ in range(m):
        gradients = torch.autograd.grad(value, parameters)
        origins, old_value = [parameter.detach().clone() for parameter in parameters], value.item()
        slope = nn.utils.parameters_to_vector(g.flatten() for g in gradients).square().sum().item()
        for trial in [1.2 * alpha / 2**halvings for halvings in range(40)] + [0.0]:
            with torch.no_grad():
                for parameter, origin, gradient in zip(parameters, origins, gradients, strict=True):
                    torch.sub(origin, gradient, alpha=trial, out=parameter)
            if (value := objective()).item() < old_value - trial * slope / 2:
                break
        else:
            break  # no step helps, down to rounding, and the last trial of 0 has restored θ
        alpha = trial
    return alpha


def sso(
    model: nn.Module, inputs: Tensor, loss: Loss, eta: Callable[[Loss, Tensor, Tensor], float], m: int, alpha: float
) -> float:
    """One round of Algorithm 1. `loss` maps the model's outputs to a number, and `eta(loss, z, ∇ℓ(z))` gives η.

    Completing the square, g(θ) = ‖f(θ) − (z_t − η ∇ℓ(z_t))‖² / (2η) plus a constant. Returns α, for the next round.
    """
    z = model(inputs).detach().requires_grad_()  # detached: the oracle differentiates in z, not in θ
    (gradient,) = torch.autograd.grad(loss(z), z)
    step_size = eta(loss, z.detach(), gradient)
    targets, parameters = z.detach() - step_size * gradient, list[Tensor](model.parameters())
    return armijo_descent(lambda: (model(inputs) - targets).square().sum() / (2 * step_size), parameters, m, alpha)


def search_target_step(loss: Loss, z: Tensor, gradient: Tensor, eta: float) -> float:
    """Halve η until ℓ(z − η ∇ℓ) ≤ ℓ(z) − 0.4 η ‖∇ℓ‖². It needs the loss, and never the model."""
    while loss(z - eta * gradient) > loss(z) - 0.4 * eta * gradient.square().sum() and eta > 1e-8:
        eta /= 2
    return eta


class StepSizes(nn.Module):
    """The rule for η, and the state that passes from round to round: the last α, and Adagrad's sum."""

    alpha: Tensor
    squared_norm_sum: Tensor

    def __init__(self, rule: str, eta: float) -> None:
        super().__init__()
        self.rule, self.eta = rule, eta
        self.register_buffer("alpha", torch.tensor(1.0, dtype=torch.float64))
        self.register_buffer("squared_norm_sum", torch.tensor(1e-12, dtype=torch.float64))

    def forward(self, loss: Loss, z: Tensor, gradient: Tensor) -> float:
        if self.rule == "adagrad":  # η / √(Σ_t ‖∇ℓ_t‖²), with the squared norm taken per sample
            return self.eta / self.squared_norm_sum.add_(gradient.square().sum().item() / len(z)).sqrt().item()
        return search_target_step(loss, z, gradient, 4 * self.eta) if self.rule == "line-search" else self.eta


@torch.no_grad()
def collect_observations(policy: Policy, env: envs.VectorEnv, num_steps: int) -> Tensor:
    """The raw observations [batch_size, obs_size] that `policy` visits."""
    observations = []
    for _ in range(num_steps):
        observations.append(torch.as_tensor(env.obs, device=policy.normalize.mean.device))
        env.step(policy.get_actions(observations[-1]).cpu().numpy())
    return torch.cat(observations)


def update_learner(
    model: nn.Module, inputs: Tensor, labels: Tensor, sizes: StepSizes, optimizer: torch.optim.Optimizer, args: Args
) -> None:
    def compute_loss(outputs: Tensor) -> Tensor:
        return (outputs - labels).square().sum() / 2

    alpha, parameters = sizes.alpha.item(), list[Tensor](model.parameters())
    if args.optimizer == "sso":
        sizes.alpha.fill_(sso(model, inputs, compute_loss, sizes, args.inner_steps, alpha))
    elif args.optimizer == "sgd":
        sizes.alpha.fill_(armijo_descent(lambda: compute_loss(model(inputs)), parameters, args.inner_steps, alpha))
    else:
        for _ in range(args.inner_steps):
            optimizer.zero_grad()
            compute_loss(model(inputs)).backward()
            optimizer.step()


def load_expert(expert: Policy, run: envs.Run, args: Args) -> None:
    """The expert must have been trained on this task. A time limit and the arguments for rendering do not count."""
    directory = Path(args.expert).expanduser() if args.expert else Path(__file__).parent / "experts" / args.env_id
    config, checkpoint = run.read_input("expert", directory)
    tasks, ignored = [], {"max_episode_steps", "width", "height", "camera_id", "camera_name"}
    for flags in config["args"], run.flags:
        tasks.append((flags["env_id"], {name: x for name, x in flags["env_kwargs"].items() if name not in ignored}))
    with envs.wrap_errors(f"cannot use --expert {directory}"):
        if (tasks[0][0].rsplit("-v", 1)[0], tasks[0][1]) != (tasks[1][0].rsplit("-v", 1)[0], tasks[1][1]):
            raise ValueError(
                "it was trained on {} with --env-kwargs {}, not on {} with {}".format(*tasks[0], *tasks[1])
            )
        if checkpoint["step"] == 0:
            raise ValueError("its checkpoint is at step 0, so it is untrained")
        expert.load_state_dict({name: checkpoint["agent"][name] for name in expert.state_dict()})


def train(args: Args, callback: envs.Callback | None = None) -> Policy:
    with envs.Run(__file__, args, callback) as run:
        unused = {"sso": ["learning_rate"], "sgd": ["learning_rate", "eta", "target_step"]}
        run.reject_unused(f"--optimizer {args.optimizer}", *unused.get(args.optimizer, ["eta", "target_step"]))
        env = run.make_env(args.num_steps, floats_per_step=512)
        env.rollout_length = math.inf  # no staggering: the authors' protocol has none
        expert, learner = Policy(env.spaces), Policy(env.spaces, linear=args.learner == "linear")
        if not run.has_state:  # otherwise the checkpoint holds the expert
            load_expert(expert, run, args)
        learner.normalize.load_state_dict(expert.normalize.state_dict())
        expert, learner = expert.to(args.device), learner.to(args.device)
        step_sizes = StepSizes(args.target_step, args.eta)
        optimizer_class = torch.optim.Adagrad if args.optimizer == "adagrad" else torch.optim.Adam
        optimizer = optimizer_class(learner.parameters(), args.learning_rate)
        training_state = {"expert": expert, "step_sizes": step_sizes, "optimizer": optimizer}

        for _ in run.iterate({"agent": learner}, training_state, args.num_rounds):
            obs = collect_observations(learner if args.behaviour == "learner" else expert, env, args.num_steps)
            inputs, labels = learner.get_inputs(obs), expert.get_actions(obs).detach()  # detached: they are data
            test_loss = F.mse_loss(learner.actor(inputs), labels)  # before the update, so on states it has not fitted
            update_learner(learner.actor, inputs, labels, step_sizes, optimizer, args)
            run.log({"losses/imitation": test_loss, "losses/fitted": F.mse_loss(learner.actor(inputs), labels)})
        run.finish()
    return learner


def load(run_dir: str | Path, best: bool = False) -> Policy:
    """The last learner of a run, or the one with the best evaluation, on the CPU."""
    args, spaces, checkpoint = envs.read_run(__file__, Args, run_dir, best)
    learner = Policy(spaces, linear=args.learner == "linear")
    learner.load_state_dict(checkpoint["agent"])
    return learner


def main() -> None:
    envs.main(__file__, Args, train)


if __name__ == "__main__":
    main()
