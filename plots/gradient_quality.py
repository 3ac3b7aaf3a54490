"""How well one batch of each estimator points along the true policy gradient, at a frozen Walker2d-v4 policy.

The reference is the policy gradient averaged over 80 other batches. This takes minutes where training runs take hours,
so it is the place to screen an idea: add an estimator to `list_estimates`.
"""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import curves
import experiment
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import envs
import ppo_continuous as ppo
import vg_ppo_thesis as vg

MODELS = ["stiefel", "stiefel-residual", "mlp"]
LAMBDAS = [0.0, 0.7, 0.9, 1.0]
SEEDS, FITTING_BATCH_COUNT, TEST_BATCH_COUNT, REFERENCE_BATCH_COUNT = (1, 2, 3), 20, 16, 80
# The frozen policies come from PPO with the settings of vg_ppo_thesis.py.
SHARED_SETTINGS = "update_epochs", "num_minibatches", "learning_rate", "critic_learning_rate", "init_log_std"
ARGS = vg.Args(chunk_length=32, model_learning_rate=2e-3, policy_path=True)
Models = tuple[vg.LatentDynamics, Callable]


def compute_actor_gradient(agent: vg.Agent, batch: vg.Batch, action_gradients: Tensor | None = None) -> Tensor:
    """The gradient in the actor's weights: from `action_gradients`, or else the policy gradient."""
    mean, log_std = agent.get_policy(batch.obs)
    if action_gradients is None:
        action_gradients = batch.advantages[:, None] * (batch.actions - mean) / (2 * log_std).exp()
    return parameters_to_vector(torch.autograd.grad(mean, [*agent.actor.parameters()], action_gradients))


def list_estimates(
    agent: vg.Agent, reward_scale: float, models: dict[str, Models], rollout: vg.Rollout, batch: vg.Batch
) -> Iterator[tuple[str, Tensor]]:
    """Each estimator's name, and its gradient in the actor's weights."""
    yield "policy gradient", compute_actor_gradient(agent, batch)
    for kind, lam in itertools.product(models, LAMBDAS):
        args = replace(ARGS, model=kind, vg_lambda=lam)  # type: ignore[arg-type]
        g = vg.compute_action_gradients(agent, *models[kind], reward_scale, rollout, args).flatten(0, 1)
        yield f"{kind} {lam}", compute_actor_gradient(agent, batch, vg.standardize_gradients(g, agent.log_std.exp()))


def fit_models(agent: vg.Agent, env: envs.VectorEnv, rollouts: list[vg.Rollout], kind: Any, seed: int) -> Models:
    dynamics, buffer = vg.LatentDynamics(agent, replace(ARGS, model=kind)), vg.ReplayBuffer(50_000, env.spaces, seed)
    reward_model = vg.RewardTerminationModel(env.spaces, env.obs_size)
    rates = ARGS.model_learning_rate, ARGS.core_learning_rate
    optimizer = vg.build_optimizer(torch.nn.ModuleList([dynamics, reward_model]), "core", *rates)
    for rollout in rollouts:
        buffer.add(rollout)
        vg.update_model_statistics(dynamics, reward_model, rollout)
        vg.update_models(dynamics, reward_model, optimizer, buffer.sample(50))
    return dynamics, vg.build_reward_function(reward_model, agent.normalize, env, true_reward=False)


def measure_cosines(seed: int) -> dict[str, list[float]]:
    """estimator -> the mean cosine of one batch, and the cosine of the mean of the test batches."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    env = envs.VectorEnv(ARGS.env_id, {}, ARGS.num_envs, ARGS.num_threads)
    env.reset(seed, stream=2)
    agent, scaler = vg.Agent(env.spaces, ARGS), vg.RewardScaler(ARGS.num_envs, ARGS.gamma)
    settings = {name: getattr(vg.Args, name) for name in SHARED_SETTINGS}
    settings.update(anneal_lr=False, eval_episodes=1)
    with tempfile.TemporaryDirectory() as directory:
        ppo.train(ppo.Args(seed=seed, total_timesteps=150_000, run_dir=directory, **settings))
        checkpoint = torch.load(f"{directory}/checkpoint.pt")
    agent.load_state_dict(checkpoint["agent"])
    scaler.load_state_dict(checkpoint["reward_scaler"])
    scale = scaler.get_scale()
    rollouts = [vg.collect_rollout(agent, env, ARGS.num_steps) for _ in range(TEST_BATCH_COUNT + REFERENCE_BATCH_COUNT)]
    batches = [vg.compute_training_batch(agent, x, x.rewards / scale, ARGS.gamma, ARGS.gae_lambda) for x in rollouts]
    reference = torch.stack([compute_actor_gradient(agent, batch) for batch in batches[TEST_BATCH_COUNT:]]).mean(0)
    models = {kind: fit_models(agent, env, rollouts[-FITTING_BATCH_COUNT:], kind, seed) for kind in MODELS}
    gradients = defaultdict(list)
    for rollout, batch in zip(rollouts[:TEST_BATCH_COUNT], batches, strict=False):
        for name, gradient in list_estimates(agent, scale, models, rollout, batch):
            gradients[name].append(gradient)
    stacked = {name: torch.stack(values) for name, values in gradients.items()}
    return {
        name: [torch.cosine_similarity(x, reference, -1).mean().item() for x in (values, values.mean(0))]
        for name, values in stacked.items()
    }


def main() -> None:
    data = experiment.load_or_compute("gradient_quality", lambda: [measure_cosines(seed) for seed in SEEDS])
    cosines = {name: np.array([seed[name] for seed in data]) for name in data[0]}  # each [seeds, 2]
    figure, all_axes = curves.create_panels(2)
    for i, (axes, title) in enumerate(
        zip(all_axes, ["One batch of 2,048 steps", f"Mean of {TEST_BATCH_COUNT} batches"], strict=True)
    ):
        for j, kind in enumerate(MODELS):
            values = np.array([cosines[f"{kind} {lam}"][:, i] for lam in LAMBDAS])
            axes.plot(LAMBDAS, values.mean(1), "o-", label=kind, color=f"C{j}")
            axes.plot(LAMBDAS, values, ".", color=f"C{j}", alpha=0.35)
        axes.axhline(cosines["policy gradient"][:, i].mean(), color="k", linestyle="--", label="policy gradient")
        axes.set(title=title, xlabel="the scan's λ", ylabel="cosine with the long-run policy gradient", ylim=(-0.3, 1))
    all_axes[0].legend()
    table = [["Estimator", "One batch", f"Mean of {TEST_BATCH_COUNT}"]]
    for name in ["policy gradient", *(f"{kind} 0.7" for kind in MODELS)]:
        table.append(
            [
                name.replace(" 0", ", λ 0"),
                *(f"{x.mean():.2f} ({x.min():.2f} to {x.max():.2f})" for x in cosines[name].T),
            ]
        )
    experiment.publish_figure("gradient_quality", figure, table)


if __name__ == "__main__":
    main()
