"""The batched stepper against Gymnasium's own envs, step for step."""

import mujoco
import numpy as np
import pytest
import toy_envs  # noqa: F401
from helpers import (
    ROOT,
    SIZES,
    assert_error_line,
    import_edited_copy,
    run_main,
)

import envs
import ppo_continuous

ROBOTS = ["Walker2d", "Hopper", "HalfCheetah", "Swimmer", "Ant", "Humanoid"]


def compare_steppers(env_id, kwargs, steps):
    """Steps both from the same seeds, with resets. Returns how many episodes terminated, and how many ran out."""
    ours, theirs = envs.VectorEnv(env_id, kwargs, 3, num_threads=2), envs.VectorEnv(env_id, kwargs, 3)
    assert isinstance(ours.sims, envs.MujocoSims)
    theirs.sims = envs.GymnasiumSims([envs.make(env_id, kwargs) for _ in range(3)])
    ours.reset(seed=7)
    theirs.reset(seed=7)
    ends = np.zeros(2, int)
    for actions in np.random.default_rng(0).uniform(-1.2, 1.2, (steps, 3, ours.action_size)):
        np.testing.assert_allclose(ours.obs, theirs.obs, rtol=1e-6, atol=1e-7)
        actual, expected = ours.step(actions), theirs.step(actions)
        np.testing.assert_allclose(actual[0], expected[0], rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(actual[1], expected[1], rtol=1e-6, atol=1e-6)
        np.testing.assert_array_equal(actual[2:], expected[2:])
        ends += np.sum(actual[2:], 1)
    return ends


@pytest.mark.parametrize("version", ["v4", "v5"])
@pytest.mark.parametrize("robot", ROBOTS)
def test_steps_and_resets_match_gymnasium(robot, version):
    terminated, truncated = compare_steppers(f"{robot}-{version}", {"max_episode_steps": 90}, 200)
    assert terminated > 0 if robot in ("Walker2d", "Hopper", "Ant", "Humanoid") else truncated == 6


@pytest.mark.parametrize("env_id", ["Walker2d-v4", "Walker2d-v5", "Hopper-v4", "Hopper-v5", "Humanoid-v5"])
def test_fallen_robots_match_too(env_id):
    """On the ground every geom makes contact, and Hopper folds up against itself."""
    assert compare_steppers(env_id, {"terminate_when_unhealthy": False, "max_episode_steps": 300}, 301).tolist() == [
        0,
        3,
    ]


def test_the_default_time_limit_matches():
    assert compare_steppers("HalfCheetah-v4", {}, 1001).tolist() == [0, 3]


def test_covered_arguments_take_effect():
    kwargs = {"forward_reward_weight": 3.0, "ctrl_cost_weight": 0.5, "healthy_reward": 2.0, "reset_noise_scale": 0.02}
    kwargs |= {"healthy_z_range": [1.1, 2], "healthy_angle_range": [-0.1, 0.3], "healthy_state_range": [-4, 4]}
    assert compare_steppers("Hopper-v5", kwargs, 60)[0] > 0
    assert compare_steppers("Hopper-v4", {"healthy_angle_range": [-9, 9], "healthy_state_range": [-1, 3]}, 60)[0] > 0
    assert compare_steppers("Ant-v5", {"contact_cost_weight": 0.1, "max_episode_steps": 30}, 30)[1] > 0


@pytest.mark.parametrize(
    ("env_id", "kwargs", "obs_size"),
    [
        ("Walker2d-v4", {"exclude_current_positions_from_observation": False}, 18),
        ("Ant-v4", {"use_contact_forces": True}, 111),
        ("Hopper-v5", {"frame_skip": 2}, 11),
    ],
)
def test_other_arguments_go_to_gymnasium(env_id, kwargs, obs_size):
    env = envs.VectorEnv(env_id, kwargs, 2)
    env.reset(seed=0)
    assert isinstance(env.sims, envs.GymnasiumSims)
    assert env.obs.shape == (2, obs_size)


@pytest.mark.parametrize("kwargs", [{}, {"frame_skip": 5}], ids=["batched", "gymnasium"])
def test_a_divergence_stops_the_run_and_leaves_no_log(kwargs, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    env = envs.VectorEnv("HalfCheetah-v5", kwargs | {"reset_noise_scale": 1e12}, 8, num_threads=2)
    env.reset(seed=0)
    with pytest.raises(envs.RunError, match="physics of HalfCheetah-v5 failed at step 8"):
        env.step(np.zeros((8, 6)))
    assert list(tmp_path.iterdir()) == []
    assert capfd.readouterr() == ("", "")


def step_with_zero_actions(env_id, kwargs):
    env = envs.VectorEnv(env_id, kwargs, 2)
    env.reset(seed=0)
    return env.step(np.zeros((2, 3)))[0]


@pytest.mark.parametrize("read_spec", [False, True])
def test_a_registered_edit_to_the_physics_takes_effect(read_spec):
    vertical_velocities = step_with_zero_actions("LowGravityHopper-v0", {"read_spec": read_spec})[:, 6]
    assert vertical_velocities == pytest.approx([-1.62 * 0.008] * 2, abs=0.006)  # the stock robot's is −0.078


@pytest.mark.parametrize(
    "edit",
    [
        lambda task: np.multiply(task.model.body_mass, 2, out=task.model.body_mass),
        lambda task: setattr(task, "init_qpos", task.init_qpos + 1),
        lambda task: setattr(task, "control_cost", lambda action: 5.0),
    ],
)
def test_an_edit_to_the_env_that_make_returns_takes_effect(edit, monkeypatch):
    make, expert = envs.make, ppo_continuous.load(ROOT / "experts" / "Hopper-v4")
    assert envs.evaluate(expert.act, "Hopper-v4", {}, 1, 0)[0] > 3000

    def make_edited(*arguments):
        edit((env := make(*arguments)).unwrapped)
        return env

    monkeypatch.setattr(envs, "make", make_edited)
    assert envs.evaluate(expert.act, "Hopper-v4", {}, 1, 0)[0] < 1000


def test_an_edit_that_would_be_ignored_is_refused():
    line = "        agent = Agent(env.spaces, args).to"
    import_edited_copy("ppo_continuous", "my_ppo", (line, f"        env.task.model.opt.gravity[2] = -1\n{line}"))
    assert_error_line(run_main("my_ppo", f"--env-id Hopper-v4 {SIZES['ppo_continuous']}"), "env.task")


def test_mujoco_does_not_time_its_own_steps():
    mujoco.set_mjcb_time(None)  # the bindings' own clock
    env = envs.VectorEnv("Ant-v5", {}, 1)
    env.reset(seed=0)
    env.step(np.zeros((1, 8)))
    mujoco.mj_step(env.task.model, data := mujoco.MjData(env.task.model))
    timer = data.timer[mujoco.mjtTimer.mjTIMER_STEP]
    assert (timer.number, timer.duration) == (1, 0)
