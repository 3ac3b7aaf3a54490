"""Figure 4.3 of the thesis: the log-trick beside reparameterisation, over 1,000 trajectories of DecisionCorridor-v0."""

import curves
import experiment
import numpy as np
import torch

import envs
import vg_markov as markov

COUNT = 1000


def measure_gradients() -> dict[str, object]:
    """For each state, the gradient in the logit of decision 1, at the uniform policy."""
    torch.manual_seed(1)
    env = envs.VectorEnv("DecisionCorridor-v0", {}, COUNT)
    env.reset(1)
    policy = markov.TablePolicy(env.spaces, torch.tensor(env.task.observations))
    exact, learned = markov.MarkovModel(20, 2), markov.MarkovModel(20, 2)
    exact.add_task(env.task)
    learned.add(*markov.collect_trajectories(policy, env, 10)[:5])
    paths = markov.collect_trajectories(policy, env, 10)
    logits = policy.logits.detach().repeat(COUNT, 1, 1).requires_grad_()  # a copy for each trajectory
    tables = markov.compute_joint_probs(logits, env.spaces.choices).expand(10, -1, -1, -1)
    returns = {
        "log-trick": markov.compute_log_trick_return(tables, paths, 1.0),
        "value gradient, exact model": markov.compute_model_return(tables, paths, exact(), 1.0),
        "value gradient, learned model": markov.compute_model_return(tables, paths, learned(), 1.0),
    }
    samples = {
        name: torch.autograd.grad(x.sum(), logits, retain_graph=True)[0][..., 1].double() for name, x in returns.items()
    }
    probs = markov.compute_joint_probs(policy.logits, env.spaces.choices)
    (true,) = torch.autograd.grad(markov.compute_exact_values(probs, exact(), 1.0)[0], policy.logits)
    return {"exact": true[:, 1], "moments": {name: [x.mean(0), x.var(0)] for name, x in samples.items()}}


def main() -> None:
    data = experiment.load_or_compute("corridor_variance", measure_gradients)
    figure, (means, variances) = curves.create_panels(2)
    table = [["Estimator", "Largest error of the mean", "Total variance"]]
    for i, (label, (mean, variance)) in enumerate(data["moments"].items()):
        states = np.arange(20) + 0.25 * (i - 1)
        means.errorbar(states, mean, 1.96 * np.sqrt(np.divide(variance, COUNT)), fmt=".", label=label)
        variances.plot(states, variance, "o", markersize=4)
        table.append(
            [
                label,
                curves.format_number(np.abs(np.subtract(mean, data["exact"])).max()),
                curves.format_number(sum(variance)),
            ]
        )
    means.plot(data["exact"], "k_", markersize=12, label="exact gradient", zorder=0)
    for axes, title in (means, "Mean, with its 95% interval"), (variances, "Variance"):
        axes.set(title=title, xlabel="state: 2 · step + memory", xticks=range(0, 20, 2))
    means.legend()
    experiment.publish_figure("corridor_variance", figure, table)


if __name__ == "__main__":
    main()
