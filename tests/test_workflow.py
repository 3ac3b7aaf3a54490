"""From a first run to a result: callbacks, fine-tuning, model reuse, the best policy, the env's measures and export."""

import gc
import importlib
import os
import signal
import threading
import weakref
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    CHECKPOINTED,
    FLAGS,
    MODEL_BASED,
    ROOT,
    SCRIPTS,
    assert_error_line,
    parse_flags,
    read_files,
    read_final_return,
    read_rows,
    run_main,
    run_small,
    run_until_signal,
    train_small,
)

import envs
import ppo_continuous

SIGN = "--env-id toy_envs:Sign-v0"


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_callback_gets_each_row_and_can_stop_the_run(script):
    rows = []
    train_small(script, "--run-dir run", lambda metrics: rows.append(metrics) or len(rows) == 2)
    assert rows == read_rows("run")
    assert len(rows) == 2
    train_small(script, "--run-dir run", rows.append)
    assert rows == read_rows("run")
    assert "eval/episodic_return" in rows[4]


def test_repeated_calls_leak_no_threads_handlers_or_agents():
    def get_resources():
        gc.collect()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
        return handlers, threading.active_count(), len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    flags = "--env-id Hopper-v4 --env-kwargs max_episode_steps=10 --num-threads 2"
    train_small("ppo_continuous", flags)
    before, agent = get_resources(), weakref.ref(train_small("ppo_continuous", flags))
    with pytest.raises(ZeroDivisionError) as error:
        train_small("ppo_continuous", flags, lambda metrics: 1 / 0)
    assert get_resources() == before, error  # the traceback keeps the run's frames alive
    assert agent() is None


@pytest.mark.parametrize("script", CHECKPOINTED)
def test_init_from_starts_a_new_run_at_the_old_weights(script):
    old = train_small(script, "--run-dir old")
    files = read_files("old")
    assert run_until_signal(script, "--init-from old --seed 2 --run-dir new", step=16) == 128 + signal.SIGTERM
    with mock.patch.object(envs.Run, "log", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
        run_small(script, "--init-from old --seed 2 --run-dir start")
    torch.testing.assert_close(importlib.import_module(script).load("start").state_dict(), old.state_dict())
    assert read_files("old") == files
    os.rename("old", "moved")
    assert run_main(script, "--run-dir new") is None
    assert [row["global_step"] for row in read_rows("new")] == [16, 32, 48, 64, 64]


@pytest.mark.parametrize("script", ["ppo_continuous", "sppo_continuous", "trpo_continuous", "vg_ppo_thesis"])
def test_the_first_update_at_the_defaults_stays_near_a_trained_policy(script):
    flags = f"--env-id Hopper-v4 --init-from '{ROOT / 'experts' / 'Hopper-v4'}' --total-timesteps 2048"
    assert run_main(script, f"{flags} --eval-episodes 1 --run-dir run") is None
    assert read_rows("run")[0]["losses/approx_kl"] < 0.1


def test_init_from_takes_another_scripts_agent_and_names_spaces_that_do_not_fit():
    expert = ROOT / "experts" / "Hopper-v4"
    flags = f"--env-id Hopper-v5 --init-from '{expert}' --learning-rate 1e-6 --eval-episodes 1 --run-dir run"
    assert run_small("sppo_continuous", flags) is None
    assert read_final_return() > 3000
    assert_error_line(run_small("ppo_continuous", f"--init-from '{expert}'"), "(11,)", "(3,)", "Pendulum-v1")
    assert_error_line(run_main("sppo_continuous", "--run-dir run --total-timesteps 128"), "--init-from run")


@pytest.mark.parametrize("script", MODEL_BASED)
def test_a_model_predicts_in_the_envs_units_and_starts_another_run(script):
    module = importlib.import_module(script)
    model_flags = "--model mlp --model-steps " + ("2 --model-width 64" if script == "vg_ppo_continuous" else "40")
    train_small(script, f"--env-id Pendulum-v1 --num-envs 32 --total-timesteps 2560 {model_flags} --run-dir old")
    env, model = gym.make("Pendulum-v1"), module.load_model("old")
    obs = np.array([env.reset(seed=seed)[0] for seed in range(20)])
    effects = model.predict(obs, np.ones((20, 1))) - model.predict(obs, -np.ones((20, 1)))
    assert effects[:, 2].mean() == pytest.approx(0.3, abs=0.06)  # a unit of torque adds 0.15 to the velocity
    np.testing.assert_allclose(model.predict(obs[-1], [0.5]), env.step(np.array([0.5]))[0], atol=0.15)
    with mock.patch.object(envs.Run, "log", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
        run_small(script, f"{model_flags} --init-model-from old --run-dir new")
    assert np.array_equal(module.load_model("new").predict(obs[0], [1]), model.predict(obs[0], [1]))
    assert np.abs(module.load("new").act(obs)).max() < 0.1
    assert_error_line(run_small(script, "--init-model-from old"), "--init-model-from", "does not fit")


@pytest.mark.parametrize("script", CHECKPOINTED)
def test_the_best_policy_is_kept_across_a_resume(script):
    module = importlib.import_module(script)
    assert run_until_signal(script, "--eval-interval 1 --run-dir run") == 128 + signal.SIGTERM
    assert run_main(script, "--run-dir run") is None
    args, evaluations = (
        parse_flags(script, "--run-dir run"),
        [row["charts/eval_return"] for row in read_rows("run")[:-1]],
    )
    assert np.mean(envs.evaluate(module.load("run", best=True).act, args.env_id, args.env_kwargs, 2, 1)) == max(
        evaluations
    )


def test_a_run_with_no_periodic_evaluation_has_no_best_policy():
    with pytest.raises(envs.RunError, match="--eval-interval"):
        ppo_continuous.load(ROOT / "experts" / "Hopper-v4", best=True)


def test_the_envs_own_measures_are_logged():
    assert run_small("a2c", f"{SIGN} --log-info error is_success --run-dir run") is None
    for row in read_rows("run")[:-1]:
        assert row["info/error"] == pytest.approx(-row["charts/episodic_return"])
        assert row["charts/success_rate"] == row["info/is_success"]
    assert 0 < max(row["charts/success_rate"] for row in read_rows("run")[:-1]) < 1
    assert_error_line(run_small("a2c", f"{SIGN} --log-info eror"), "--log-info eror", "'error'")
    flags = "--env-id Hopper-v4 --env-kwargs max_episode_steps=8 --log-info x_position --run-dir hopper"
    assert run_small("a2c", flags) is None
    assert 0 < abs(read_rows("hopper")[0]["info/x_position"]) < 0.1


@pytest.mark.parametrize("script", MODEL_BASED)
def test_a_users_differentiable_reward_gets_the_envs_units(script, monkeypatch):
    env_class, calls = importlib.import_module("toy_envs").Sign, []
    compute_reward = env_class.differentiable_reward

    def record_reward(env, obs, action, next_obs):
        calls.append((obs, action))
        return compute_reward(env, obs, action, next_obs)

    monkeypatch.setattr(env_class, "differentiable_reward", record_reward)
    assert run_small(script, f"{SIGN} --env-kwargs scale=2 offset=10 bound=5 --true-reward") is None
    obs, actions = (torch.cat(column) for column in zip(*calls, strict=True))
    assert obs.round().unique().tolist() == [8, 12]
    assert actions.requires_grad
    assert 1 < actions.abs().max() <= 5


@pytest.mark.parametrize("script", CHECKPOINTED)
def test_an_exported_policy_gives_the_same_actions(script):
    agent, env = train_small(script), envs.VectorEnv(parse_flags(script, FLAGS[script]).env_id, {}, 5)
    env.reset(0)
    obs = torch.tensor(env.obs)
    program = torch.export.export(agent, (obs[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    np.testing.assert_allclose(program.module()(obs).detach(), agent.act(env.obs).reshape(5, -1), atol=1e-6)
