"""Section 5.1 of the thesis: a model that was fitted on one task, reused where only the reward has changed."""

import curves
import delayed_reward
import experiment
import numpy as np

import envs
import sweep

SOURCE = "vg_ppo_continuous.py --env-id HalfCheetah-v4 --total-timesteps 3e4"
SOURCE_DIRECTORY = "runs/figures/source_model"
THRESHOLD = 2000
BACKWARDS = f"{SOURCE} --env-kwargs forward_reward_weight=-1.0"
RUNS = {"a new model": BACKWARDS, "the forward task's model": f"{BACKWARDS} --init-model-from {SOURCE_DIRECTORY}"}


def train_source_model() -> None:
    job = experiment.create_job(SOURCE, seed=0)
    sweep.run_locally([job], envs.CORE_COUNT)
    (link := experiment.HERE.parent / SOURCE_DIRECTORY).unlink(missing_ok=True)
    link.symlink_to(job.run_directory)


def get_steps_to_threshold(run: experiment.Summary) -> float:
    returns = np.array(run[curves.RETURN], float)
    return min(((returns >= THRESHOLD).nonzero()[0] + 1) * run["steps"] / len(returns), default=np.inf)


def main() -> None:
    if experiment.parse_rerun_flag():
        train_source_model()
    results = experiment.measure_commands(RUNS.values())
    figure, (axes,) = curves.create_panels(1)
    table = [["Start", "Mean action", f"Steps to a training return of {THRESHOLD:,}"]]
    for label, command in RUNS.items():
        runs = results[command]
        experiment.draw_runs(axes, runs, label)
        steps = delayed_reward.format_spread([get_steps_to_threshold(run) for run in runs])
        table.append([label, curves.format_mean(experiment.get_column(runs, "final")), steps])
    axes.set(title="HalfCheetah-v4, running backwards", xlabel="steps", ylabel="training return")
    axes.legend()
    experiment.publish_figure("model_reuse", figure, table)


if __name__ == "__main__":
    main()
