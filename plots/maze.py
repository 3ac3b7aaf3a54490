"""Figures 4.1 and 4.2 of the thesis: the Decision Maze, and the gradient that singles out its key decision.

The last panel trains a policy with that gradient, and with the log-trick.
"""

import curves
import experiment
import numpy as np
import torch

import envs
import vg_markov as markov

RUNS = {
    "value gradient, exact model": "vg_markov.py --model exact --total-timesteps 5e4",
    "value gradient, learned model": "vg_markov.py --total-timesteps 5e4",
    "log-trick": "vg_markov.py --estimator log-trick --total-timesteps 5e4",
}
COMMANDS = [*RUNS.values()]


def measure_gradients() -> dict[str, object]:
    """The shortest of 64 random walks that take 40 steps or more to the goal, through a model fitted to others."""
    torch.manual_seed(1)
    env = envs.VectorEnv("DecisionMaze-v0", {}, 64)
    policy, model = (
        markov.TablePolicy(env.spaces, torch.tensor(env.task.observations)),
        markov.MarkovModel(*env.task.rewards.shape),
    )
    env.reset(1)
    model.add(*markov.collect_trajectories(policy, env, 1000)[:5])
    env.reset(2)
    paths = markov.collect_trajectories(policy, env, 200)
    lengths = paths.dones.byte().argmax(0) + 1
    length, i = lengths.where(lengths >= 40, 999).min(0)
    path = markov.Trajectories(*(field[:length, i, None] for field in paths))
    logits = policy.logits.detach().repeat(int(length), 1, 1, 1).requires_grad_()
    markov.compute_model_return(markov.compute_joint_probs(logits, env.spaces.choices), path, model(), 1.0).backward()
    gradient = torch.as_tensor(logits.grad).sum((1, 2)).T.double()
    return {"states": [env.task.states[state] for state in path.states[:, 0]], "gradient": gradient.numpy().round(5)}


def main() -> None:
    data, results = experiment.load_or_compute("maze", measure_gradients), experiment.measure_commands(COMMANDS)
    figure, (maze, heat, training) = curves.create_panels(3)
    marks = np.array([list(row) for row in envs.DecisionMaze.MAP])
    marks[0, 0] = "A"
    cells = np.array([cell for cell, _ in data["states"]] + [(4, 6)])
    maze.imshow(marks == "#", cmap="Greys", vmax=1.5)
    maze.plot(*(cells + np.random.default_rng(0).uniform(-0.15, 0.15, cells.shape)).T[::-1], alpha=0.6, linewidth=1)
    for (y, x), mark in np.ndenumerate(marks):
        maze.text(x, y, mark.strip(".#"), ha="center", va="center", size=16, weight="bold")
    maze.set(title="A random walk from A, through the key K, to G", xticks=[], yticks=[])

    sizes = np.abs(data["gradient"])
    key = next(t for t, (y, x) in enumerate(cells) if marks[y, x] == "K")
    figure.colorbar(heat.imshow(sizes, aspect="auto", cmap="magma_r"), ax=heat)
    heat.set(title=f"Size of each logit's gradient; K is step {key}", xlabel="step")
    heat.set_yticks(range(6), ["left", "right", "up", "down", "decide −1", "decide +1"])
    heat.grid(False)
    decisions = [["Decision's gradient at the key", "Largest at any other step"]]
    decisions.append(
        [curves.format_number(sizes[4:, key].max()), curves.format_number(np.delete(sizes[4:], key, 1).max())]
    )

    table = [["Estimator", "Mean training return over the run", "Over its last tenth"]]
    for label, command in RUNS.items():
        runs = results[command]
        experiment.draw_runs(training, runs, label)
        whole = np.nanmean(np.array(experiment.get_column(runs, curves.RETURN), float), 1)
        table.append([label, curves.format_mean(whole), curves.format_mean(experiment.get_column(runs, "score"))])
    training.set(title="Training", xlabel="steps", ylabel="training return", ylim=(-0.3, 1.1))
    training.legend()
    experiment.publish_figure("maze", figure, decisions, table)


if __name__ == "__main__":
    main()
