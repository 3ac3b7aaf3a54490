"""Figure 4.5 of the thesis: the size of the return's gradient in each action, through each kind of fitted model."""

import curves
import experiment
import numpy as np
import torch

import envs
import svg_continuous as svg
import vg_ppo_thesis as thesis

MODELS = ["stiefel", "stiefel-residual", "mlp", "gru"]
CORE_RATES = {"DelayedRewardLine-v0": 1e-2, "DelayedRewardLookup-v0": 1e-3}


def measure_gradients(env_id: str, kind: str, seed: int) -> dict[str, object]:
    """Fit the model to 60 episodes of the first policy, then run the thesis's scan on their true returns."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    env = envs.VectorEnv(env_id, {}, 60)
    env.reset(seed)
    agent = svg.Agent(env.spaces, svg.Args(norm_obs=False, init_log_std=-1))
    dynamics = svg.Dynamics(env.spaces, agent.normalize, kind, env.obs_size)  # the thesis script's models, and a GRU
    reward_model, rollout = svg.RewardTerminationModel(env.spaces, env.obs_size), svg.collect_rollout(agent, env, 50)
    core_rate, buffer = 1e-2 if kind == "gru" else CORE_RATES[env_id], svg.ReplayBuffer(3000, env.spaces, seed)
    optimizer = svg.build_optimizer(torch.nn.ModuleList([dynamics, reward_model]), "core", 1e-2, core_rate)
    for stage in range(8):
        svg.scale_learning_rates(optimizer, 1 - stage / 8)
        buffer.add(rollout)
        svg.update_model_statistics(dynamics, reward_model, rollout)
        svg.fit_models(dynamics, reward_model, optimizer, buffer.sample(75))
    transitions = states, _, _ = rollout.obs.float().requires_grad_(), rollout.actions, rollout.next_obs.float()
    (d_states,) = torch.autograd.grad(env.get_true_reward()(*transitions).sum(), states)
    one_step_gradients = d_states, torch.zeros_like(rollout.actions), torch.zeros_like(states)
    decays = thesis.compute_lambdas(rollout.terminated, 1.0, 50)
    gradients = thesis.backpropagate_action_gradients(dynamics, None, transitions, one_step_gradients, decays, 50)[
        ..., 0
    ]
    actions, true = rollout.actions[:25, :, 0], torch.zeros(50, 60)
    true[:25] = 2 * (torch.tensor(env.task.targets)[:, None] - actions) * (actions.abs() < 1)
    sizes = {"size": gradients.abs().mean(1), "true": true.abs().mean(1)}
    cosine = torch.cosine_similarity(gradients.flatten().double(), true.flatten().double(), 0).item()
    return {name: [*map(experiment.round_value, x.tolist())] for name, x in sizes.items()} | {"cosine": cosine}


def main() -> None:
    data = experiment.load_or_compute(
        "action_gradients",
        lambda: {
            task: {kind: [measure_gradients(task, kind, seed) for seed in experiment.SEEDS] for kind in MODELS}
            for task in CORE_RATES
        },
    )
    figure, all_axes = curves.create_panels(2)
    table = [["Task", "Model", "Size in steps 0 to 24, over the true size", "Cosine with the true gradient"]]
    for axes, (task, models) in zip(all_axes, data.items(), strict=True):
        for kind, runs in models.items():
            sizes, true = (np.array(experiment.get_column(runs, name)) for name in ("size", "true"))
            low, median, high = np.percentile(sizes[:, :-1], [0, 50, 100], axis=0)
            axes.semilogy(median, label=kind)
            axes.fill_between(range(49), low, high, alpha=0.15, linewidth=0)
            ratio = curves.format_mean(sizes[:, :25].mean(1) / true[:, :25].mean(1))
            table.append([task, kind, ratio, curves.format_mean(experiment.get_column(runs, "cosine"))])
        axes.semilogy(true.mean(0)[:25], "k:", label="true (0 from step 25)")
        axes.set(title=task, xlabel="step of the action", ylabel="mean size of the gradient")
    all_axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.set_figwidth(10)
    experiment.publish_figure("action_gradients", figure, table)


if __name__ == "__main__":
    main()
