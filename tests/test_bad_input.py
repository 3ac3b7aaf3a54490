"""Bad input gets one line that names the cause, and loses nothing. Unusual input trains."""

import os

import pytest
import torch
import toy_envs
from helpers import (
    CHECKPOINTED,
    CONTINUOUS,
    MODEL_BASED,
    ROOT,
    SCRIPTS,
    assert_error_line,
    read_files,
    read_rows,
    run_main,
    run_small,
    start_process,
)

import envs
import sppo_continuous

MINIBATCHED = ["ppo_continuous", "vg_ppo_thesis", "sppo_continuous", "trpo_continuous"]
TOY = "--env-id toy_envs:"
CASES = [
    (SCRIPTS, "--env-id Walker2D-v4", ["Walker2D-v4", "Walker2d"]),
    (SCRIPTS, "--env-id Walker2d-v2", ["Walker2d-v2"]),
    (SCRIPTS, "--env-id no_such_module:Env-v0", ["no_such_module"]),
    (SCRIPTS, "--env-id Hopper-v4 --env-kwargs colour=red", ["colour"]),
    (SCRIPTS, "--env-id Hopper-v4 --env-kwargs healthy_z_range=0.7", ["healthy_z_range"]),
    (SCRIPTS, "--env-id FrozenLake-v1 --env-kwargs is_slippery=no", ["is_slippery=no"]),
    (SCRIPTS, "--env-id FrozenLake-v1 --env-kwargs is_slippery=Flase", ["is_slippery=Flase"]),
    (SCRIPTS, "--env-kwargs length", ["--env-kwargs"]),
    (SCRIPTS, "--seed -1", ["--seed"]),
    (SCRIPTS, "--seed one", ["--seed", "one"]),
    (SCRIPTS, "--sede 3", ["--sede"]),
    ([script for script in SCRIPTS if script != "sso_imitation"], "--gamma nan", ["--gamma", "nan"]),
    (CHECKPOINTED, "--num-envs -4", ["--num-envs", "-4"]),
    (CHECKPOINTED, "--eval-episodes 100000000000", ["--eval-episodes", "10000"]),
    (CHECKPOINTED, f"{TOY}Images-v0", ["limit", "images"]),
    (CHECKPOINTED, "--init-from nowhere", ["--init-from", "nowhere"]),
    (CHECKPOINTED[:9], "--total-timesteps 15", ["--total-timesteps", "--num-envs", "--num-steps"]),
    (CHECKPOINTED[:9], "--num-steps 1000000000 --total-timesteps 1e12", ["--num-steps", "limit is 2 GiB"]),
    (["sso_imitation"], "--num-steps 1000000000", ["--num-steps", "limit is 2 GiB"]),
    ([*CONTINUOUS, "sso_imitation"], "--device gpu", ["--device gpu"]),
    ([*MINIBATCHED, *MODEL_BASED[1:], "sso_imitation"], "--env-id CartPole-v1", ["ppo.py", "a2c.py"]),
    (["ppo"], "--env-id Pendulum-v1", ["ppo_continuous.py"]),
    (["ppo", "a2c", "vg_markov", *MODEL_BASED], "--learning-rate inf", ["--learning-rate"]),
    (MINIBATCHED, "--num-minibatches 17", ["--num-minibatches"]),
    (MINIBATCHED, "--update-epochs 1000000000", ["--update-epochs", "10000"]),
    (CONTINUOUS, "--num-envs 100000 --total-timesteps 1e7", ["--num-envs", "limit"]),
    (CONTINUOUS, f"{TOY}Count3-v0 --capture-video", ["--capture-video"]),
    (MODEL_BASED, "--true-reward", ["--true-reward", "differentiable_reward"]),
    (MODEL_BASED, "--buffer-size 10000000000", ["--buffer-size", "limit"]),
    (MODEL_BASED, "--model-steps 1000000000000", ["--model-steps", "10000"]),
    (MODEL_BASED, "--model mlp --core-learning-rate 1e-3", ["--core-learning-rate", "--model mlp"]),
    (["svg_continuous"], "--horizon 9", ["--horizon", "--num-steps"]),
    (["vg_markov"], "--env-id CartPole-v1", ["DecisionMaze-v0"]),
    (["vg_markov"], "--estimator log-trick --model exact", ["--model", "--estimator"]),
    (["sppo_continuous"], "--eta 0.5", ["--eta", "--surrogate sppo"]),
    (["sppo_continuous"], "--surrogate smdpo --clip-coef 0.2", ["--clip-coef", "--surrogate smdpo"]),
    (["a2c"], "--reinforce --gae-lambda 0.95", ["--gae-lambda", "--reinforce"]),
    (["a2c"], "--env-id CartPole-v1 --init-log-std 0", ["--init-log-std", "--env-id"]),
    (["vg_ppo_thesis"], "--model mlp --max-growth 1.5", ["--max-growth", "--model mlp"]),
    (["vg_ppo_thesis"], "--chunk-length 9", ["--chunk-length", "--num-steps"]),
    (["vg_ppo_thesis"], "--latent-size 4 --policy-path", ["--policy-path", "--latent-size"]),
    (["vg_ppo_continuous"], "--no-scan --max-growth 1", ["--max-growth", "--no-scan"]),
    (["vg_ppo_continuous"], "--mix linear", ["--mix", "vg_ppo_thesis.py"]),
    (["sso_imitation"], "--learning-rate 1e-3", ["--learning-rate", "--optimizer sso"]),
    (["sso_imitation"], "--optimizer adam --eta 2", ["--eta", "--optimizer adam"]),
    (["decision_aware_tabular"], "--critic-loss mse --tradeoff 1", ["--tradeoff", "--critic-loss"]),
]


@pytest.mark.parametrize(("script", "flags", "causes"), [(name, *rest) for names, *rest in CASES for name in names])
def test_it_is_refused_in_one_line_and_leaves_no_directory(script, flags, causes, capfd):
    assert_error_line(run_small(script, flags), *causes)
    assert os.listdir() == []
    assert capfd.readouterr() == ("", "")


def test_a_real_process_prints_that_line_alone():
    process = start_process("vg_ppo_continuous.py", "--env-id Walker2d-v2")
    assert_error_line(process.communicate()[0].removesuffix("\n"), "Walker2d-v2")
    assert process.returncode == 1


@pytest.mark.parametrize("steps", ["64", "6_4", "6.4e1"])
def test_total_timesteps_in_any_spelling(steps):
    assert run_small("ppo_continuous", f"--total_timesteps={steps} --run-dir run") is None
    assert read_rows("run")[-1]["global_step"] == 64


@pytest.mark.parametrize(
    ("script", "flags"),
    [(script, f"--num-minibatches {count}") for script in MINIBATCHED for count in (3, 16)]
    + [(script, "--num-envs 1 --num-steps 1 --num-minibatches 1") for script in MINIBATCHED]
    + [("vg_ppo_continuous", "--num-envs 1 --num-steps 1 --total-timesteps 3 --buffer-size 1")]
    + [("a2c", "--num-envs 1 --num-steps 1"), ("svg_continuous", "--num-envs 1 --num-steps 1 --horizon 1")]
    + [("svg_continuous", f"--model {model} --no-policy-path --horizon inf") for model in ("gru", "mlp")],
)
def test_odd_sizes_train_with_finite_weights(script, flags):
    assert run_small(script, f"{flags} --run-dir run") is None
    assert all(weight.isfinite().all() for weight in torch.load("run/checkpoint.pt")["agent"].values())


@pytest.mark.parametrize("script", CONTINUOUS)
def test_dict_observations_and_shifted_bounds(script):
    toy_envs.DictObs.recorded_actions.clear()
    assert (
        run_small(
            script, f"{TOY}DictObs-v0 {'--noise-scale 3' if script == 'vg_ppo_continuous' else '--init-log-std 1'}"
        )
        is None
    )
    assert (min(toy_envs.DictObs.recorded_actions), max(toy_envs.DictObs.recorded_actions)) == (0, 10)


@pytest.mark.parametrize("script", CONTINUOUS)
def test_every_episode_is_logged_once_with_its_raw_return(script):
    assert (
        run_small(script, "--env-id Pendulum-v1 --num-envs 4 --num-steps 100 --total-timesteps 1600 --run-dir run")
        is None
    )
    logged = read_rows("run")[:-1]
    assert [(row["charts/episodes"], row["charts/episodic_length"]) for row in logged] == [(0, None), (4, 200)] * 2
    assert -2000 < logged[1]["charts/episodic_return"] < -600


@pytest.mark.parametrize(("quantity", "value"), [("reward", "nan"), ("observation", "inf")])
@pytest.mark.parametrize("script", CONTINUOUS)
def test_a_non_finite_env_stops_the_run(script, quantity, value):
    message = run_small(
        script, f"--env-id toy_envs:NonFinite-v0 --env-kwargs quantity={quantity} value={value} --run-dir run"
    )
    assert_error_line(message, f"non-finite {quantity}", "step 42")
    assert all(weight.isfinite().all() for weight in torch.load("run/checkpoint.pt")["agent"].values())


@pytest.mark.parametrize("script", CHECKPOINTED)
def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(script, monkeypatch):
    log, saved = envs.Run.log, []

    def log_nan(run, metrics):
        if run.iteration == 1:
            saved.append(read_files("run")["checkpoint.pt"])
            metrics |= {"losses/policy_loss": torch.tensor(torch.nan)}
        log(run, metrics)

    monkeypatch.setattr(envs.Run, "log", log_nan)
    assert_error_line(run_small(script, "--run-dir run"), "losses/policy_loss is nan", "step 32")
    assert saved == [read_files("run")["checkpoint.pt"]]
    assert len(read_rows("run")) == 1


@pytest.mark.parametrize("script", CONTINUOUS)
def test_real_divergence_is_one_line(script):
    policy_flag = "--target-kl" if script == "trpo_continuous" else "--learning-rate"
    assert_error_line(run_small(script, f"{policy_flag} 1e25 --critic-learning-rate 1e25"), "at step")


@pytest.mark.parametrize(
    ("defect", "cause"), [("reward", "reward is None"), ("shape", "shape (3,)"), ("tuple", "step")]
)
def test_a_malformed_step_is_one_line(defect, cause):
    assert_error_line(run_small("ppo_continuous", f"{TOY}Malformed-v0 --env-kwargs defect={defect}"), cause)


def test_an_error_in_the_users_constructor_keeps_its_traceback():
    with pytest.raises(AssertionError) as error:
        run_small("ppo_continuous", f"{TOY}Exclusive-v0 --num-envs 2")
    assert error.traceback[-1].path.name == "toy_envs.py"
    assert toy_envs.Exclusive.open_count == 0


def test_an_unused_flag_is_refused_from_python_too():
    with pytest.raises(envs.RunError, match="--eta has no effect with --surrogate sppo"):
        sppo_continuous.train(sppo_continuous.Args(eta=0.1))


def test_a_shadowed_envs_module_is_named(tmp_path):
    (tmp_path / "envs.py").write_text("")
    (tmp_path / "my_ppo.py").write_text((ROOT / "ppo_continuous.py").read_text())
    assert f"loaded {tmp_path / 'envs.py'}" in start_process(tmp_path / "my_ppo.py", "").communicate()[0]


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_explains_the_flags(script, capsys):
    assert run_main(script, "--help") == 0
    assert "also log to wandb" in capsys.readouterr().out
