"""Everything that is outside an algorithm. Each section uses only those above it.

1. Our tasks: DelayedRewardLookup-v0, DelayedRewardLine-v0, DecisionMaze-v0 and DecisionCorridor-v0.
2. The batched MuJoCo stepper.
3. The vector environment: `Spaces` and `VectorEnv`.
4. Evaluation and video.
5. The run directory: flags, config, metrics, wandb, progress, signals, checkpoints and their migration.
"""

import ast
import ctypes
import difflib
import hashlib
import inspect
import io
import itertools
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
import traceback
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from importlib.machinery import PathFinder
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Concatenate, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import tyro
from gymnasium import spaces
from tqdm import tqdm
lazy import mujoco
lazy import torch
lazy import wandb
lazy from mujoco.batch import Batch

Array = np.ndarray
Policy = Callable[[Array], Array]  # flat observations -> the env's own actions


class RunError(Exception):
    """An error in the flags, the files or the env, which a script reports in one line."""


@contextmanager
def wrap_errors(context: object) -> Iterator[None]:
    """Report any exception as one line that starts with `context`."""
    try:
        yield
    except Exception as error:
        raise RunError(f"{context}: {' '.join(str(error).split())[:300] or repr(error)}") from error


# ------------------------------------------------------------------------------------------------------------ our tasks


class DelayedRewardLookup(gym.Env):
    """Section 4.2 of the thesis. The observation is the memory, then a one-hot clock. The best return is 0.

    With n = `length` and k = `memory`, step j < k writes its action into slot j, and step n − k + j pays
    −(slot j − α_j)². So every reward depends on exactly one action, taken n − k steps before.
    With a `projection` above 0, the observation is a fixed random projection to that many numbers.
    """

    def __init__(self, length: int = 50, memory: int = 25, projection: int = 0) -> None:
        if not 0 < memory < length:
            raise ValueError(f"memory ({memory}) must be at least 1 and less than length ({length})")
        self.length, self.memory, self.delay = length, memory, length - memory
        self.targets = 0.8 * np.sin(1 + 2.4 * np.arange(memory), dtype=np.float32)  # α: fixed, and far from smooth
        self.num_slots, self.reward_slots = self.get_layout()
        size = self.num_slots + length
        self.projection = np.random.default_rng(0).uniform(-1, 1, (projection, size)) / size if projection else None
        self.observation_space = spaces.Box(-1, 1, (projection or size,))
        self.action_space = spaces.Box(-1, 1, (1,))

    def get_layout(self) -> tuple[int, slice]:
        """The number of slots, and which of them the last k steps read."""
        return self.memory, slice(0, self.memory)

    def write_action(self, slots: Array, action: float) -> None:
        if self.t < self.memory:
            slots[self.t] = action

    def get_obs(self) -> Array:
        return self.state.copy() if self.projection is None else (self.projection @ self.state).astype(np.float32)

    def differentiable_reward(self, obs: Any, action: Any, next_obs: Any) -> Any:
        """The reward of each transition. It takes arrays, or tensors as --true-reward passes them."""
        if obs is not self.state and self.projection is not None:
            raise RunError("--true-reward needs the state, which --env-kwargs projection hides")
        targets = self.targets if isinstance(obs, Array) else obs.new_tensor(self.targets)
        mask = obs[..., -self.memory :] > 0.5  # the clock only selects a slot, so the reward has no gradient in it
        return -(mask * (obs[..., self.reward_slots] - targets) ** 2).sum(-1)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Array, dict]:
        super().reset(seed=seed)
        self.t = 0
        self.state = np.zeros(self.num_slots + self.length, np.float32)
        self.state[self.num_slots] = 1
        return self.get_obs(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict]:
        reward = float(self.differentiable_reward(self.state, action, None))
        slots, clock = self.state[: self.num_slots], self.state[self.num_slots :]
        self.write_action(slots, min(max(action[0], -1), 1))
        clock[self.t] = 0
        self.t += 1
        clock[self.t % self.length] = 1
        return self.get_obs(), reward, self.t == self.length, False, {}


class DelayedRewardLine(DelayedRewardLookup):
    """The same rewards with linear dynamics: each action passes down a shift register as long as the delay."""

    def get_layout(self) -> tuple[int, slice]:
        return self.delay, slice(self.delay - 1, self.delay)

    def write_action(self, slots: Array, action: float) -> None:
        slots[1:] = slots[:-1].copy()
        slots[0] = action


class TableTask(gym.Env):
    """A deterministic task with few states, given by tables of next states, rewards and terminations."""

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012
    start: Any

    def __init__(self, states: Sequence[Any], choices: tuple[int, ...], render_mode: str | None) -> None:
        self.states, self.choices, self.render_mode = states, choices, render_mode
        transitions = [[self.get_transition(state, *action) for action in np.ndindex(choices)] for state in states]
        self.next_states = np.array([[states.index(state) for state, _, _ in row] for row in transitions])  # [S, A]
        self.rewards = np.array([[reward for _, reward, _ in row] for row in transitions])
        self.terminations = np.array([[terminated for _, _, terminated in row] for row in transitions])
        self.observations = np.array([self.get_obs(state) for state in states], np.float32)
        self.observation_space = spaces.Box(-1, 1, self.observations.shape[1:])
        self.action_space = spaces.MultiDiscrete([*choices]) if len(choices) > 1 else spaces.Discrete(choices[0])

    get_transition: Callable[..., tuple[Any, float, bool]]  # (state, *action) -> next state, reward, terminated
    get_obs: Callable[[Any], list[float]]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Array, dict]:
        super().reset(seed=seed)
        self.index = self.states.index(self.start)
        return self.observations[self.index].copy(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict]:
        entry = self.index, np.ravel_multi_index(tuple(np.atleast_1d(action)), self.choices)
        self.index = self.next_states[entry]
        obs = self.observations[self.index].copy()
        return obs, float(self.rewards[entry]), bool(self.terminations[entry]), False, {}


class DecisionMaze(TableTask):
    """Section 4.1. An action is a move and a decision. The first decision made on the key K is stored, as −1 or +1,
    and the goal G pays it. The observation is the one-hot cell, then that memory (0 until it is set)."""

    MAP = ("...#...", "...#...", "...K...", "...#...", "...#..G")
    MOVES = ((0, -1), (0, 1), (-1, 0), (1, 0))  # left, right, up, down
    start = ((0, 0), 0)

    def __init__(self, render_mode: str | None = None) -> None:
        self.cells = {(y, x): mark for y, row in enumerate(self.MAP) for x, mark in enumerate(row) if mark != "#"}
        super().__init__(list(itertools.product(self.cells, (0, -1, 1))), (4, 2), render_mode)

    def get_transition(self, state: Any, move: int, decision: int) -> tuple[Any, float, bool]:
        cell, memory = state
        if self.cells[cell] == "K" and memory == 0:
            memory = 2 * decision - 1
        neighbour = (cell[0] + self.MOVES[move][0], cell[1] + self.MOVES[move][1])
        cell = neighbour if neighbour in self.cells else cell
        at_goal = self.cells[cell] == "G"
        return (cell, memory), memory * at_goal, at_goal

    def get_obs(self, state: Any) -> list[float]:
        return [cell == state[0] for cell in self.cells] + [state[1]]

    def render(self) -> Any:
        (y, x), memory = self.states[self.index]
        rows = list(self.MAP)
        rows[y] = rows[y][:x] + "A" + rows[y][x + 1 :]
        return "\n".join([*rows, f"memory {memory}"])


class DecisionCorridor(TableTask):
    """Figure 4.3. Ten binary decisions in a row: the first is stored, and the last step pays −1 or +1 by it.
    The observation is one-hot over the 20 pairs (step, memory)."""

    LENGTH = 10
    start = (0, 0)

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(list(np.ndindex(self.LENGTH, 2)), (2,), render_mode)

    def get_transition(self, state: Any, decision: int) -> tuple[Any, float, bool]:
        t, memory = state
        if t == self.LENGTH - 1:
            return state, 2 * memory - 1, True
        return (t + 1, decision if t == 0 else memory), 0, False

    def get_obs(self, state: Any) -> list[float]:
        return [other == state for other in self.states]

    def render(self) -> Any:
        t, memory = self.states[self.index]
        return f"{'.' * t}A{'.' * (self.LENGTH - 1 - t)}\nmemory {memory}"


gym.register("DelayedRewardLookup-v0", f"{__name__}:DelayedRewardLookup")
gym.register("DelayedRewardLine-v0", f"{__name__}:DelayedRewardLine")
gym.register("DecisionMaze-v0", f"{__name__}:DecisionMaze", max_episode_steps=200)
gym.register("DecisionCorridor-v0", f"{__name__}:DecisionCorridor")


# ------------------------------------------------------------------------------------------- the batched MuJoCo stepper


class MujocoSims:
    """Gymnasium's six locomotion robots, v4 and v5, stepped together on MuJoCo's native thread pool.

    Every constant is read from `env`, and the results equal its own, step for step.
    """

    ENTRY_POINT = r"gymnasium\.envs\.mujoco\.(walker2d|hopper|half_cheetah|swimmer|ant|humanoid)_v([45]):\w+"
    ARGUMENTS = frozenset(
        {"forward_reward_weight", "ctrl_cost_weight", "contact_cost_weight", "reset_noise_scale", "healthy_reward"}
        | {"terminate_when_unhealthy", "healthy_z_range", "healthy_angle_range", "healthy_state_range"}
    )

    @classmethod
    def supports(cls, env_id: str, env: Any) -> bool:
        """Whether `env` is a stock robot: no wrapper, other argument, or edit to its model or its attributes."""
        spec = gym.registry.get(env_id.rpartition(":")[2])
        if not spec or not re.fullmatch(cls.ENTRY_POINT, str(spec.entry_point)):
            return False
        if env.spec.kwargs.keys() - cls.ARGUMENTS or env.spec.additional_wrappers:
            return False
        with closing(type(env.unwrapped)(**env.spec.kwargs)) as stock:
            return serialize_physics(env.unwrapped) == serialize_physics(stock)

    def __init__(self, env: Any, num_envs: int, num_threads: int) -> None:
        self.env, self.time_limit = env.unwrapped, env.spec.max_episode_steps or np.inf
        self.robot, version = re.findall(self.ENTRY_POINT, env.spec.entry_point)[0]
        self.infos: list[dict] = [{}] * num_envs
        self.v5 = version == "5"
        self.planar = self.robot in ("walker2d", "hopper", "half_cheetah")
        self.observes_contact_forces = self.robot == "humanoid" or (self.robot == "ant" and self.v5)
        model = build_planar_model(self.env) if self.planar else self.env.model
        self.batch = Batch(model, num_envs, min(num_threads, num_envs), persistent=self.observes_contact_forces)
        self.qpos, self.qvel = self.batch.qpos, self.batch.qvel
        # That model has no motors. Their torques, gear · action, go straight to all joints but the root's three.
        self.controls = self.batch.qfrc_applied[:, 3:] if self.planar else self.batch.ctrl
        self.gears = self.env.model.actuator_gear[:, 0] if self.planar else 1.0
        for field in {"ant": ["xpos"], "humanoid": ["xipos", "cinert", "cvel", "qfrc_actuator"]}.get(self.robot, []):
            self.batch.bind(field)  # a derived field is filled in only by the calls that follow its binding
        self.contact_forces = np.zeros((num_envs, model.nbody, 6))
        self.step_counts = np.zeros(num_envs, int)
        self.initial_state = self.batch.state[0].copy()
        self.dt = self.env.dt
        self.joints = self.batch.state[:, 1 : 1 + model.nq + model.nv]  # a view: a row starts with time, qpos, qvel
        max_velocity = 10 if self.robot in ("walker2d", "hopper") else np.inf
        self.obs_limits = np.repeat([np.inf, max_velocity], [model.nq, model.nv])
        self.can_terminate = self.robot not in ("half_cheetah", "swimmer")
        if self.can_terminate:
            self.healthy_low, self.healthy_high = self.get_healthy_bounds()

    def get_healthy_bounds(self) -> Array:
        """[2, joints]: a robot is healthy while all of `joints` lie strictly between these."""
        ranges = [(1 if self.planar else 2, self.env._healthy_z_range)]
        if self.planar:
            ranges += [(2, self.env._healthy_angle_range)]
        if self.robot == "hopper":
            ranges += [(i, self.env._healthy_state_range) for i in range(2, self.joints.shape[1])]
        bounds = np.tile([[-np.inf], [np.inf]], self.joints.shape[1])
        for i, (low, high) in ranges:
            bounds[:, i] = max(bounds[0, i], low), min(bounds[1, i], high)
        return bounds

    def reset(self, ids: Array, seeds: Sequence[int] | None = None) -> Array:
        if seeds is not None:
            self.rngs = [np.random.default_rng(seed) for seed in seeds]
        self.batch.state[ids] = self.initial_state  # as `batch.reset` does, but without waking the threads
        scale, nq, nv = self.env._reset_noise_scale, self.env.model.nq, self.env.model.nv
        for i in ids:
            self.qpos[i] += self.rngs[i].uniform(-scale, scale, nq)
            if self.robot in ("half_cheetah", "ant"):
                self.qvel[i] += scale * self.rngs[i].standard_normal(nv)
            else:
                self.qvel[i] += self.rngs[i].uniform(-scale, scale, nv)
        if not self.planar:  # the planar robots observe nothing that is derived from the state
            self.batch.forward(ids)
        self.step_counts[ids] = self.contact_forces[ids] = 0
        return self.get_obs()[ids]

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array]:
        env, x_before, actions = self.env, self.get_x_position(), actions.astype(float)
        self.controls[:] = self.gears * actions
        self.batch.step(nstep=env.frame_skip)
        self.step_counts += 1
        reward = getattr(env, "_forward_reward_weight", 1) * (self.get_x_position() - x_before) / self.dt
        reward -= env._ctrl_cost_weight * np.square(actions).sum(1)
        if self.observes_contact_forces:
            reward -= self.compute_contact_cost()
        terminated = np.zeros(len(reward), bool)
        if self.can_terminate:
            healthy = ((self.healthy_low < self.joints) & (self.joints < self.healthy_high)).all(1)
            terminated = ~healthy & bool(env._terminate_when_unhealthy)
            reward += env._healthy_reward * (healthy if self.v5 else healthy | terminated)  # v4 pays for the fall too
        return self.get_obs(), reward, terminated, self.step_counts >= self.time_limit

    def get_x_position(self) -> Array:
        if self.robot == "humanoid":
            return self.batch.xipos[:, :, 0] @ self.env.model.body_mass / self.env.model.body_mass.sum()
        return (self.batch.xpos[:, 1, 0] if self.robot == "ant" else self.qpos[:, 0]).copy()

    def compute_contact_cost(self) -> Array | float:
        """Fill in `contact_forces`, which a step alone does not compute, and return their cost."""
        env = self.env
        for i, forces in enumerate(self.contact_forces):
            mujoco.mj_rnePostConstraint(env.model, self.batch.get_data(i, env.data))
            forces[:] = env.contact_forces if self.robot == "ant" else env.data.cfrc_ext
        if not self.v5:
            return 0.0
        cost = env._contact_cost_weight * np.square(self.contact_forces).sum((1, 2))
        return cost if self.robot == "ant" else cost.clip(*env._contact_cost_range)

    def get_obs(self) -> Array:
        obs = self.joints.clip(-self.obs_limits, self.obs_limits)[:, 1 if self.planar else 2 :]  # no x, y
        if not self.observes_contact_forces:
            return obs
        parts = [obs]
        body, joint = (1, 6) if self.v5 else (0, 0)  # v5 leaves out the world body and the free joint
        if self.robot == "humanoid":
            parts += [self.batch.cinert[:, body:], self.batch.cvel[:, body:], self.batch.qfrc_actuator[:, joint:]]
        parts += [self.contact_forces[:, body:]]
        return np.concatenate([part.reshape(len(part), -1) for part in parts], 1)

    def close(self) -> None:
        self.env.close()
        vars(self).clear()  # the batch joins its threads when the last view of it is released


def build_planar_model(env: Any) -> Any:
    """The env's model with the same physics and less computation, for robots made of a few geoms.

    MuJoCo searches for geoms that may touch in every evaluation of the dynamics. Here there are so few candidates
    that it is quicker to list them all, each with the parameters that MuJoCo would mix for it. It would also compute
    the motors' torques each time, though they stay the same through a step, so the caller sets those in their place.
    """
    model, spec = env.model, mujoco.MjSpec.from_file(env.fullpath)
    for pair in map(list, itertools.combinations(range(model.ngeom), 2)):
        first, second = model.geom_bodyid[pair]
        adjacent = first == second or 0 < first == model.body_parentid[second]
        if not adjacent and (model.geom_contype[pair] & model.geom_conaffinity[pair][::-1]).any():
            spec.add_pair(
                geomname1=spec.geoms[pair[0]].name,
                geomname2=spec.geoms[pair[1]].name,
                condim=model.geom_condim[pair].max(),
                friction=model.geom_friction[pair].max(0)[[0, 0, 1, 2, 2]],
                solref=model.geom_solref[pair].mean(0),
                solimp=model.geom_solimp[pair].mean(0),
                margin=model.geom_margin[pair].sum(),
            )
    for geom in spec.geoms:
        geom.contype = geom.conaffinity = 0
    for part in [*spec.actuators, *spec.cameras, *spec.lights]:
        spec.delete(part)
    flags = mujoco.mjtDisableBit
    spec.option.disableflags |= flags.mjDSBL_ISLAND.value | flags.mjDSBL_SENSOR.value | flags.mjDSBL_ACTUATION.value
    with warnings.catch_warnings(action="ignore"):  # HalfCheetah's file uses a deprecated attribute
        return spec.compile()


def serialize_physics(env: Any) -> bytes:
    """The model and the attributes of a MuJoCo env, to detect edits."""
    buffer = np.empty(mujoco.mj_sizeModel(env.model), np.uint8)
    mujoco.mj_saveModel(env.model, None, buffer)
    settings = {name: x for name, x in vars(env).items() if isinstance(x, int | float | tuple | Array | Callable)}
    return buffer.tobytes() + repr([x for x in settings.items() if "np_random" not in x[0]]).encode()


def disable_mujoco_timers() -> None:
    """MuJoCo's Python bindings time each stage of each step, which takes up to a third of a small robot's step.

    The C library skips that if its clock `mjcb_time` is null. `mujoco.set_mjcb_time(None)` turns the timers back on.
    """
    (library,) = Path(mujoco.__file__).parent.glob("*mujoco.*")
    ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "mjcb_time").value = None


# ----------------------------------------------------------------------------------------------- the vector environment

MAX_OBS_SIZE = 2048
MAX_STORED_BYTES = 2**31
MAX_ACTION_BOUND = 1e15  # a larger bound stands for infinity; scaling by it would overflow float32
MIN_STAGGERED_LENGTH = 201
mujoco_warnings: list[str] = []  # MuJoCo would print these, log them to the working directory, and continue


@contextmanager
def wrap_library_errors(context: str) -> Iterator[None]:
    """Like `wrap_errors`, but an exception from the user's own code keeps its traceback."""
    try:
        yield
    except Exception as error:
        frames = (frame for x in (error, error.__context__) if x for frame, _ in traceback.walk_tb(x.__traceback__))
        packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
        libraries = {__name__, "gymnasium", "mujoco", "numpy", *sys.stdlib_module_names}
        if isinstance(error, RunError) or packages - libraries:
            raise
        with wrap_errors(context):
            raise


def make(env_id: str, kwargs: dict[str, Any]) -> gym.Env:
    """One Gymnasium env."""
    mujoco.set_mju_user_warning(mujoco_warnings.append)
    disable_mujoco_timers()
    if ":" in env_id and "" not in sys.path:
        sys.path.append("")  # `my_module:MyEnv-v0` may name a file in the working directory
    with wrap_library_errors(f"cannot make --env-id {env_id}"), warnings.catch_warnings(action="ignore"):
        try:
            env = gym.make(env_id, **{"disable_env_checker": True} | kwargs)
        except ImportError as error:  # a missing module, or a retired version such as Walker2d-v2
            similar = difflib.get_close_matches(env_id, gym.registry.keys() - {env_id}, n=1)
            hint = f" Try {similar[0]}." if similar and ":" not in env_id else ""
            raise RunError(f"cannot make --env-id {env_id}: {' '.join(str(error).split())}{hint}") from error
    parameters = inspect.signature(type(env.unwrapped)).parameters
    for name, value in kwargs.items():
        default = parameters[name].default if name in parameters else None
        is_false_word = str(value).lower() in ("no", "off") and not isinstance(default, str)
        if isinstance(value, str) and (isinstance(default, bool) or is_false_word):
            raise RunError(f"--env-kwargs {name}={value} is a string, which counts as true: write true or false")
        is_stock = type(env.unwrapped).__module__.startswith("gymnasium.")
        expected = np.asarray(default) if is_stock and isinstance(default, float | tuple) else None
        if expected is not None and (isinstance(value, str) or np.shape(value) != expected.shape):
            raise RunError(f"--env-kwargs {name}={value} must have the form of its default, {default}")
    return env


def serialize_space(space: Any) -> list[Any]:
    """The structure of an observation space, as plain values. Bounds are left out."""
    match space:
        case spaces.Dict() | spaces.Tuple():
            items = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            return ["composite", [[key, serialize_space(part)] for key, part in items]]
        case spaces.Discrete() | spaces.MultiDiscrete():
            sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
            return ["one-hot", np.array([sizes, space.start]).tolist()]
    return ["array", list(space.shape)]


def get_obs_shape(layout: list[Any]) -> tuple[int, ...]:
    """The shape of one observation, for a `layout` that is not composite."""
    kind, details = layout
    return tuple(details) if kind == "array" else np.shape(details[0])


def check_obs_shape(actual: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if actual != expected and not (math.prod(actual) == 1 == math.prod(expected)):
        raise ValueError(f"the observation has shape {actual}, and its space has shape {expected}")


def stack_obs(layout: list[Any], observations: Sequence[Any]) -> Any:
    """The observations of several envs as one batch. `layout` is from `serialize_space`."""
    kind, details = layout
    if kind == "composite":
        return {key: stack_obs(part, [obs[key] for obs in observations]) for key, part in details}
    shape = get_obs_shape(layout)
    for actual_shape in set(map(np.shape, observations)):
        check_obs_shape(actual_shape, shape)
    return np.concatenate(observations, axis=None).reshape(len(observations), *shape)


def flatten_obs(layout: list[Any], obs: Any) -> Array:
    """One observation or a batch, as float64 [..., obs_size]."""
    kind, details = layout
    if kind == "composite":
        return np.concatenate([flatten_obs(part, obs[key]) for key, part in details], -1)
    obs, shape = np.array(obs, float), get_obs_shape(layout)  # a copy, since an env may reuse its array
    batch_rank = max(0, obs.ndim - len(shape))
    check_obs_shape(obs.shape[batch_rank:], shape)
    obs = obs.reshape(*obs.shape[:batch_rank], math.prod(shape))
    if kind == "array":
        return obs
    sizes, starts = np.reshape(details, (2, -1))
    one_hots = [obs[..., i, None] == starts[i] + np.arange(size) for i, size in enumerate(sizes)]
    return np.concatenate(one_hots, -1, dtype=float)


class Spaces:
    """A task's spaces as plain values, which a checkpoint stores, and the maps between the env's form and a policy's.

    A policy sees flat observations. Its continuous actions are in [-1, 1] wherever the env's are bounded. Its discrete
    actions are indices, where column i is below `choices[i]`.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self.state, self.obs_size, self.choices = state, state["obs_size"], state["choices"]
        self.low, self.high = low, high = np.array([state["low"], state["high"]])
        self.action_size, has_low, has_high = len(low), np.isfinite(low), np.isfinite(high)
        self.policy_low, self.policy_high = np.where(has_low, -1.0, -np.inf), np.where(has_high, 1.0, np.inf)
        self.is_bounded = bool((has_low & has_high).all())
        self.radius = np.where(has_low & has_high & (not self.choices), (high - low) / 2, 1)
        self.center = low if self.choices else np.select([has_low, has_high], [low + self.radius, high - 1], 0)

    @classmethod
    def from_env(cls, env_id: str, env: Any) -> Spaces:
        observations, actions, choices = env.observation_space, env.action_space, []
        with wrap_errors(f"{env_id} needs numeric observations of a fixed size, not {observations}"):
            obs_size, layout = int(spaces.flatdim(observations)), serialize_space(observations)
        if obs_size > MAX_OBS_SIZE:
            raise RunError(f"{env_id} observes {obs_size} numbers; the limit is {MAX_OBS_SIZE}, which excludes images")
        if isinstance(actions, spaces.Box) and np.issubdtype(actions.dtype, np.floating):
            bounds = np.array([actions.low, actions.high], float)
            low, high = np.where(np.abs(bounds) < MAX_ACTION_BOUND, bounds, np.copysign(np.inf, bounds))
        elif isinstance(actions, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            zeros = np.zeros(actions.shape or (), int)
            sizes = actions.n if isinstance(actions, spaces.Discrete) else getattr(actions, "nvec", zeros + 2)
            choices = np.ravel(sizes).tolist()
            low = np.ravel(getattr(actions, "start", zeros))
            high = low + choices - 1
        else:
            raise RunError(f"{env_id} acts in {actions}; use a float Box, Discrete, MultiDiscrete or MultiBinary")
        state = {"obs_size": obs_size, "layout": layout, "choices": choices, "text": f"{observations} -> {actions}"}
        state |= {"low": low.ravel().tolist(), "high": high.ravel().tolist()}
        return cls(state | {"shape": list(actions.shape), "dtype": str(actions.dtype)})

    def clip(self, actions: Any) -> Any:
        """A tensor of a policy's continuous actions, limited as the env limits them."""
        if self.is_bounded:
            return actions.clamp(-1, 1)
        return actions.clamp(actions.new_tensor(self.policy_low), actions.new_tensor(self.policy_high))

    def to_env_units(self, actions: Any) -> Any:
        """A policy's actions [..., action_size], as an array or a tensor, in the env's units and within its bounds."""
        constants = self.center, self.radius, self.low, self.high
        center, radius, low, high = constants if isinstance(actions, Array) else map(actions.new_tensor, constants)
        return (center + radius * actions).clip(low, high)

    def to_policy_units(self, actions: Any) -> Array:
        """The inverse of `to_env_units`, for one of the env's actions or a batch."""
        flat_actions = flatten_obs(["array", self.state["shape"]], actions)
        return (flat_actions - self.center) / np.where(self.radius, self.radius, 1)

    def to_env_form(self, actions: Array) -> Array:
        """Flat actions in the env's units, with the shape and the dtype of its action space."""
        return actions.reshape((*actions.shape[:-1], *self.state["shape"])).astype(self.state["dtype"])[()]

    def flatten(self, obs: Any) -> Array:
        """One observation or a batch, in the env's form or already flat, as [..., obs_size]."""
        kind, details = self.state["layout"]
        if isinstance(obs, list | Array) and np.shape(obs)[-1:] == (self.obs_size,):
            is_native = np.shape(obs)[-len(details) :] == tuple(details) if kind == "array" else False
            if not is_native and (kind == "array" or np.asarray(obs).dtype.kind == "f"):
                return np.array(obs, float)
        return flatten_obs(self.state["layout"], obs)

    def act(self, agent: Any, obs: Any) -> Array:
        """The env's action for its observation, from a module that maps flat observations to the env's units."""
        with torch.no_grad():
            actions = agent(torch.as_tensor(self.flatten(obs), device=next(agent.parameters()).device))
        return self.to_env_form(actions.cpu().numpy().clip(self.low, self.high))


class GymnasiumSims:
    """Any Gymnasium envs, stepped one after the other."""

    def __init__(self, members: list[gym.Env]) -> None:
        self.members, self.layout = members, serialize_space(members[0].observation_space)
        self.infos: Sequence[dict] = []

    def reset(self, ids: Array, seeds: Sequence[int] | None = None) -> Array:
        with wrap_library_errors("the env's reset must return (obs, info)"):
            results = [self.members[i].reset(seed=None if seeds is None else seeds[i]) for i in ids]
            return flatten_obs(self.layout, stack_obs(self.layout, [obs for obs, _ in results]))

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array]:
        with wrap_library_errors("the env's step must return (obs, reward, terminated, truncated, info)"):
            results = [env.step(action) for env, action in zip(self.members, actions, strict=True)]
            obs, rewards, terminated, truncated, self.infos = zip(*results, strict=True)
            if any(reward is None for reward in rewards):
                raise ValueError("the reward is None")
            flat_obs = flatten_obs(self.layout, stack_obs(self.layout, obs))
            scalars = np.array([[np.asarray(x).item() for x in row] for row in (rewards, terminated, truncated)], float)
        return flat_obs, scalars[0], scalars[1] > 0, scalars[2] > 0

    def close(self) -> None:
        for env in self.members:
            env.close()


class Episode(NamedTuple):
    env_index: int
    total_reward: float
    length: int
    info: dict[str, Any]  # from its last step


class VectorEnv:
    """`num_envs` copies of a task, in the form that `Spaces` gives a policy. An episode that ends restarts at once.

    `obs` [num_envs, obs_size] is what to act on. It is float64, so that a large offset costs no precision.
    """

    def __init__(
        self, env_id: str, kwargs: dict[str, Any], num_envs: int, num_threads: int = 1, needs_info: bool = False
    ) -> None:
        self.env_id, self.kwargs, self.num_envs, self.num_threads = env_id, kwargs, num_envs, num_threads
        self.needs_info, self.rollout_length, self.is_staggered = needs_info, math.inf, False
        self.open()

    def open(self) -> None:
        with ExitStack() as stack:
            env = stack.enter_context(make(self.env_id, self.kwargs))
            self.task: Any = env.unwrapped
            self.spaces = Spaces.from_env(self.env_id, env)
            self.obs_size, self.action_size = self.spaces.obs_size, self.spaces.action_size
            own_limit = self.task.length if isinstance(self.task, DelayedRewardLookup) else None
            self.max_episode_steps = getattr(env.spec, "max_episode_steps", None)  # where Gymnasium truncates
            self.time_limit: Any = self.max_episode_steps or own_limit
            self.sims: Any
            if not self.needs_info and MujocoSims.supports(self.env_id, env):
                self.sims = MujocoSims(env, self.num_envs, self.num_threads)
            else:
                others = [stack.enter_context(make(self.env_id, self.kwargs)) for _ in range(self.num_envs - 1)]
                self.sims = GymnasiumSims([env, *others])
            stack.pop_all()

    def check_storage(self, row_count: int, flags: str, extra_floats: int = 0) -> None:
        """Refuse more transitions than fit, counting the `extra_floats` that a script computes for each."""
        size = row_count * (16 * self.obs_size + 4 * (self.action_size + extra_floats))
        if size > MAX_STORED_BYTES:
            raise RunError(f"{flags} would need {size / 2**30:.1f} GiB; the limit is {MAX_STORED_BYTES // 2**30} GiB")

    def stagger(self, length: int) -> None:
        """If episodes are long, truncate each env's current one at a different step, and do not log that episode.

        Envs that start together reach their time limit together. Every rollout would then show only one part of an
        episode, and the networks would forget the rest.
        """
        if length >= max(self.rollout_length + 1, MIN_STAGGERED_LENGTH) and not self.is_staggered:
            self.max_lengths[1:], self.is_staggered = length * np.arange(1, self.num_envs) / self.num_envs, True

    def reset(self, seed: int, steps: int = 0, stream: int = 0) -> None:
        """Start new episodes, `steps` into a run. Each triple of arguments has its own 32-bit seeds."""
        seeds = np.random.SeedSequence(seed, spawn_key=(stream, steps)).generate_state(self.num_envs)
        self.steps, self.max_lengths, self.is_staggered = steps, np.full(self.num_envs, np.inf), False
        self.returns, self.lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self.episodes: list[Episode] = []
        self.log_from_step = 0
        self.stagger(self.time_limit or 0)
        self.obs = self.check_finite("observation", self.sims.reset(np.arange(self.num_envs), seeds.tolist()))

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array]:
        """Returns the true next observation, even where an episode ended, then reward, terminated and truncated."""
        actions = self.check_finite("action", actions).reshape(self.num_envs, self.action_size)
        return self.step_in_env_form(self.spaces.to_env_form(self.spaces.to_env_units(actions)))

    def step_in_env_form(self, actions: Array) -> tuple[Array, Array, Array, Array]:
        mujoco_warnings.clear()
        next_obs, rewards, terminated, truncated = self.sims.step(actions)
        self.steps += self.num_envs
        if mujoco_warnings:  # after a divergence MuJoCo resets the simulation, which would look like a transition
            raise RunError(f"the physics of {self.env_id} failed at step {self.steps}: {mujoco_warnings[0]}")
        self.returns += self.check_finite("reward", rewards)
        self.lengths += 1
        self.obs = self.check_finite("observation", next_obs)
        is_cut = self.lengths >= self.max_lengths
        if len(ids := (terminated | truncated | is_cut).nonzero()[0]):
            for i in ids[np.isinf(self.max_lengths[ids]) & (self.steps >= self.log_from_step)].tolist():
                info = dict(self.sims.infos[i] or {})
                self.episodes.append(Episode(i, float(self.returns[i]), int(self.lengths[i]), info))
            hidden_limit = self.lengths[ids].max() if truncated.any() or len(ids) == self.num_envs else 0
            self.returns[ids], self.lengths[ids], self.max_lengths[ids] = 0, 0, np.inf
            self.stagger(hidden_limit)  # an env need not declare its time limit
            self.obs = next_obs.copy()
            self.obs[ids] = self.check_finite("observation", self.sims.reset(ids))
        return next_obs, rewards.astype(np.float32), terminated, truncated | is_cut

    def check_finite(self, name: str, values: Array) -> Array:
        # Not by a dot product: on a large batch that wakes BLAS threads, which then spin on the simulator's cores.
        if not np.abs(values).max() < 3e38:  # false for NaN too; larger values are infinite as float32
            raise RunError(f"non-finite {name} in {self.env_id} at step {self.steps}")
        return values

    def get_true_reward(self) -> Callable[..., Any]:
        """The env's differentiable reward, as a function of flat observations and a policy's actions."""
        if not (compute_reward := getattr(self.task, "differentiable_reward", None)):
            raise RunError(
                f"--true-reward needs a method differentiable_reward(obs, action, next_obs) in {self.env_id}"
            )
        return lambda obs, actions, next_obs: compute_reward(obs, self.spaces.to_env_units(actions), next_obs)

    def close(self) -> None:
        if sims := vars(self).pop("sims", None):
            sims.close()


# ------------------------------------------------------------------------------------------------- evaluation and video

MAX_EPISODE_LENGTH = 10_000  # evaluation cuts an episode here, if the env declares no time limit


@contextmanager
def seed_global_generators(*entropy: int) -> Iterator[None]:
    """Seed the global generators of `random`, numpy and torch, and restore their states afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    python_seed, numpy_seed, torch_seed = np.random.SeedSequence(entropy).generate_state(3).tolist()
    with ExitStack() as stack:
        stack.callback(random.setstate, python_state)
        stack.callback(np.random.set_state, numpy_state)
        random.seed(python_seed)
        np.random.seed(numpy_seed)
        if "torch" in sys.modules:  # the tabular scripts do not import it
            stack.enter_context(torch.random.fork_rng([0] if torch.cuda.is_initialized() else []))
            torch.manual_seed(torch_seed)
        yield


def run_episodes(policy: Policy, env_id: str, kwargs: dict[str, Any], count: int, seed: int) -> list[Episode]:
    """`count` new episodes. They run in sequence on one env, which may be stepping through a list of scenarios.

    The stock robots have no such state, and run side by side. Each runs a fixed number, so short ones are not favoured.
    """
    with seed_global_generators(seed, 1), ExitStack() as stack:
        env = stack.enter_context(closing(VectorEnv(env_id, kwargs, 1)))
        if isinstance(env.sims, MujocoSims):
            env = stack.enter_context(closing(VectorEnv(env_id, kwargs, min(count, 16))))
        env.reset(seed, stream=1)
        episodes, episodes_remaining = [], np.bincount(np.arange(count) % env.num_envs)
        while episodes_remaining.any():
            env.step_in_env_form(env.check_finite("action", policy(env.obs)))
            if not env.time_limit and env.lengths[0] >= MAX_EPISODE_LENGTH:
                env.episodes.append(Episode(0, float(env.returns[0]), MAX_EPISODE_LENGTH, {"is_cut": True}))
                env.returns[0], env.lengths[0], env.obs[0] = 0, 0, env.sims.reset(np.array([0]))[0]
            for episode in env.episodes:
                if episodes_remaining[episode.env_index]:
                    episodes_remaining[episode.env_index] -= 1
                    episodes.append(episode)
            env.episodes.clear()
    return episodes


def evaluate(policy: Policy, env_id: str, kwargs: dict[str, Any], episodes: int, seed: int) -> list[float]:
    """The raw returns of `run_episodes`."""
    return [episode.total_reward for episode in run_episodes(policy, env_id, kwargs, episodes, seed)]


@contextmanager
def open_camera(env_id: str, kwargs: dict[str, Any], seed: int) -> Iterator[tuple[VectorEnv, Callable[[], Any]]]:
    """An env at the start of the first evaluation episode, and its `render`. It needs no display."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")
    with seed_global_generators(seed, 1), ExitStack() as stack:
        with wrap_errors(f"--capture-video cannot render {env_id}"):
            env = stack.enter_context(closing(VectorEnv(env_id, kwargs | {"render_mode": "rgb_array"}, 1)))
        env.reset(seed, stream=1)
        is_mujoco, render = hasattr(env.task, "mujoco_renderer"), env.sims.members[0].render
        if is_mujoco and not any("camera" in name for name in kwargs):
            # Gymnasium's default camera is fixed, and a robot that has learned to walk leaves the frame.
            env.task.mujoco_renderer.camera_id = mujoco.mj_name2id(env.task.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        hint = " (on Linux, MuJoCo needs EGL: apt install libegl1 libgl1-mesa-dri)" if is_mujoco else ""
        with wrap_errors(f"--capture-video cannot render {env_id}{hint}"):
            if np.ndim(render()) != 3:
                raise ValueError("render returns no rgb_array frame")
        yield env, render


def record_video(policy: Policy, env_id: str, kwargs: dict[str, Any], seed: int, path: Path) -> None:
    """Record the first evaluation episode, in real time and at about 30 frames a second."""
    import imageio.v2 as imageio

    with open_camera(env_id, kwargs, seed) as (env, render):
        frame_rate = env.sims.members[0].metadata.get("render_fps") or 30
        stride = max(1, round(frame_rate / 30))
        with imageio.get_writer(path, fps=frame_rate / stride, macro_block_size=2) as video:
            while not env.episodes and env.steps < (env.time_limit or MAX_EPISODE_LENGTH):
                if env.steps % stride == 0:
                    video.append_data(render())
                env.step_in_env_form(policy(env.obs))


# ---------------------------------------------------------------------------------------------------- the run directory

FORMAT_VERSION = 3
LAUNCH_FLAGS = ("run_dir", "num_threads", "device", "capture_video", "compile")  # a resume does not inherit these
FREE_FLAGS = (*LAUNCH_FLAGS, "track", "eval_episodes", "eval_interval", "log_info")  # and it may change these
CORE_COUNT = min(os.process_cpu_count() or 1, int(os.environ.get("SLURM_CPUS_PER_TASK", 4096)))
Metrics = dict[str, Any]
Callback = Callable[[Metrics], object]


class Limits(NamedTuple):
    """The closed interval that a flag's value must lie in."""

    low: float
    high: float


Fraction = Annotated[float, Limits(0, 1)]
Positive = Annotated[float, Limits(1e-30, 1e30)]
NonNegative = Annotated[float, Limits(0, 1e30)]
LogStd = Annotated[float, Limits(-20, 20)]
Index = Annotated[int, Limits(0, 2**63 - 1)]
Size = Annotated[int, Limits(1, 10**12)]
Timesteps = Annotated[float, Limits(1, 1e15)]
Width = Annotated[int, Limits(1, 4096)]  # a number of envs, threads or features
Count = Annotated[int, Limits(1, 10_000)]  # a number of repetitions within one iteration


def parse_literal(text: str) -> Any:
    """A Python or JSON literal, with true, false and inf in any case. Any other text is returned as it is."""
    constants = {"true": True, "false": False, "null": None, "inf": math.inf, "infinity": math.inf}

    class ReplaceNames(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Constant:
            return ast.Constant(constants[node.id.lower()])

    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, KeyError), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(ReplaceNames().visit(ast.parse(text.strip(), mode="eval")))
    return text


def parse_kwargs(words: Sequence[str]) -> dict[str, Any]:
    """The value of --env-kwargs: `length=200 memory=100`, or one JSON object."""
    if words and isinstance(kwargs := parse_literal(" ".join(words)), dict):
        return kwargs
    pairs = [pair.partition("=") for word in words for pair in re.split(r"[,\s]+(?=\w+=)", word.strip(", "))]
    if not all(name.isidentifier() and equals for name, equals, _ in pairs):
        raise RunError(f"--env-kwargs takes name=value pairs or one JSON object, not {' '.join(words)!r}")
    return {name: parse_literal(text) for name, _, text in pairs}


EnvKwargs = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(
        "*", "NAME=VALUE ...", parse_kwargs, lambda _: True, lambda x: [repr(x)]
    ),
]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def encode_value(value: Any) -> Any:
    """A flag's value, or a whole `Args`, as strict JSON."""
    match value:
        case Enum():
            return value.name
        case np.generic() | np.ndarray():
            return encode_value(value.tolist())
        case dict():
            return {str(encode_value(key)): encode_value(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [encode_value(item) for item in (value if isinstance(value, Sequence) else sorted(value, key=str))]
        case float() if not math.isnan(value):
            return min(max(value, -1e308), 1e308)
        case None | int() | str():
            return value
        case _ if is_dataclass(value):
            return {field.name: encode_value(getattr(value, field.name)) for field in fields(value)}
    return re.sub(r" at 0x\w+", "", str(value))


def decode_value(annotation: Any, value: Any) -> Any:
    """The inverse of `encode_value`. A dataclass field that `value` lacks takes its default."""
    kind, parameters = get_origin(annotation) or annotation, [x for x in get_args(annotation) if x is not ...] or [Any]
    if kind is Annotated or kind is Union:
        for option in parameters:
            with suppress(Exception, SystemExit):
                if encode_value(decoded := decode_value(option, value)) == value:
                    return decoded
    elif isinstance(value, dict) and isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: decode_value(hints[name], item) for name, item in value.items() if name in hints})
    elif isinstance(value, dict):
        return {decode_value(parameters[0], key): decode_value(parameters[-1], item) for key, item in value.items()}
    elif isinstance(value, list):
        items = map(decode_value, itertools.cycle(parameters), value)
        return (kind if kind in (tuple, set, frozenset) else list)(items)
    elif isinstance(value, str) and kind not in (str, Any, Literal):  # a path, an enum or a date
        return tyro.cli(annotation, args=["--", value], console_outputs=False)
    return value * math.inf if value in (-1e308, 1e308) else value


def decode_args[T](args_class: type[T], config: dict[str, Any]) -> T:
    with wrap_errors("cannot use the flags in config.json"):
        args = decode_value(args_class, {name: x for name, x in config["args"].items() if name not in LAUNCH_FLAGS})
        if isinstance(kwargs := parse_literal(config.get("env_kwargs_repr", "")), dict):  # JSON has no tuples
            args.env_kwargs = kwargs
    return args


def check_limits(args: Any) -> None:
    """Check each flag that is annotated with `Limits`, and make its value a Python number."""
    for name, hint in get_type_hints(type(args), include_extras=True).items():
        for option in get_args(hint) if get_origin(hint) is Union else [hint]:
            kind, limits, *_ = *get_args(option), None, None
            if isinstance(limits, Limits) and not isinstance(value := getattr(args, name), str | None):
                if not limits.low <= value <= limits.high or (kind is int and value != int(value)):
                    rule = f"{'an integer ' * (kind is int)}within the limits {limits.low:g} and {limits.high:g}"
                    raise RunError(f"{format_flag(name)} must be {rule}, not {value}")
                setattr(args, name, kind(value))


def group_flags(words: Sequence[str]) -> list[list[str]]:
    """The words before the first flag, then each flag with its values."""
    groups: list[list[str]] = [[]]
    for word in words:
        groups.append(word.split("=", 1) if word.startswith("--") else [*groups.pop(), word])
    return groups


def parse_args[T](script: str, args_class: type[T], words: Sequence[str]) -> T:
    """The flags in `words`, over those saved in --run-dir, over the defaults."""
    hints, given = get_type_hints(args_class), dict[str, list[str]]()
    env_kwargs, (words, *groups) = dict[str, Any](), group_flags(words)
    for flag, *values in groups:  # accept the forms that a wandb sweep agent writes, such as --anneal_lr=False
        name, value = flag[2:].replace("-", "_"), parse_literal(values[0]) if len(values) == 1 else None
        if name == "env_kwargs":
            values = [repr(env_kwargs := env_kwargs | parse_kwargs(values))]
        elif hints.get(name) is bool and value in (True, False):
            flag, values = format_flag(name if value else f"no_{name}"), []
        elif int in (hints.get(name), *get_args(hints.get(name))) and isinstance(value, float) and value.is_integer():
            values = [str(int(value))]
        elif get_origin(hints.get(name)) in (list, tuple) and isinstance(value, list):
            values = [str(item) for item in value]
        given[name if name in hints else name.removeprefix("no_")] = values
        words += [f"{flag}={values[0]}"] if len(values) == 1 else [flag, *values]
    directory = Path(*given.get("run_dir", [])).expanduser()
    is_resumed = given.get("run_dir") and (directory / "config.json").exists()
    defaults = decode_args(args_class, read_config(directory, script)) if is_resumed else args_class()
    try:
        with redirect_stderr(io.StringIO()) as output:
            args = tyro.cli(args_class, args=words, default=defaults)
    except SystemExit as error:
        if not error.code:
            raise
        message = re.sub(r"[│╭╮╰╯─]|-{3,}", " ", output.getvalue().partition("\n")[2])  # tyro draws a box
        raise RunError(" ".join(message.partition("For full helptext")[0].split())) from None
    vars(args)["given_flags"] = set(given)
    return args


def main(script: str, args_class: type, train: Callable[[Any], object]) -> None:
    """A script's command line. `script` is its `__file__`."""
    try:
        train(parse_args(script, args_class, sys.argv[1:]))
    except (RunError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def find_sources(script: Path, env_id: str) -> dict[str, Path]:
    """The files of the script, of the env's module and of the local modules that they import, by relative path."""
    entry_point = getattr(gym.registry.get(env_id), "entry_point", "")
    env_module = env_id if ":" in env_id else getattr(entry_point, "__module__", None) or str(entry_point)
    always = {__name__, "stiefel", re.split("[.:]", env_module)[0]} - {"gymnasium", ""}  # even when installed
    sources, pending, seen = {script.name: script}, [script], set(sys.stdlib_module_names)
    while pending:
        names = always - {"stiefel"}
        with suppress(SyntaxError):  # an import reports that
            for node in ast.walk(ast.parse(pending.pop().read_bytes())):
                if isinstance(node, ast.Import):
                    names |= {alias.name.partition(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    names.add(node.module.partition(".")[0])
        for name in names - seen:
            spec = getattr(sys.modules.get(name), "__spec__", None)
            spec = spec or PathFinder.find_spec(name, [str(script.parent), *sys.path, ""])
            for location in map(Path, (spec.submodule_search_locations or [spec.origin or ""]) if spec else []):
                if name in always or not {"site-packages", "dist-packages"} & set(location.parts):
                    files = list(location.rglob("*.py")) if spec and spec.submodule_search_locations else [location]
                    pending += (files := [file for file in files if file.suffix == ".py"])
                    sources |= {file.relative_to(location.parent).as_posix(): file for file in files}
        seen |= names
    return sources


def compute_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a crash leaves either the old content or the new."""
    with open(path.with_suffix(".partial"), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def read_metrics(directory: Path) -> list[Metrics]:
    """The rows of metrics.jsonl, without a last line that a crash left incomplete."""
    path = directory / "metrics.jsonl"
    with wrap_errors(f"cannot read {path}"):
        *lines, last_line = path.read_text("utf-8-sig").split("\n") if path.exists() else [""]
        with suppress(ValueError):
            lines.append(json.dumps(json.loads(last_line)))
        return json.loads(f"[{','.join(filter(str.strip, lines))}]")


def read_config(directory: Path, script: str | None = None) -> dict[str, Any]:
    """config.json, in the current format. With `script`, the run must be that script's."""
    with wrap_errors(f"cannot use {directory / 'config.json'}"):
        config = json.loads((directory / "config.json").read_bytes())
        if config.get("format_version", 1) == 1:
            config = migrate_config(config, read_metrics(directory))
        if config["format_version"] not in (2, FORMAT_VERSION):  # those two differ in a checkpoint alone
            raise ValueError(f"it is in format {config['format_version']}, which needs a later release")
        if script and config["script"] != Path(script).stem:
            raise ValueError(
                f"open this run with: python {config['script']}.py --run-dir {shlex.quote(str(directory))}"
            )
    return config | {"format_version": FORMAT_VERSION}


def check_row_count(directory: Path, rows: Sequence[Metrics], expected: int) -> None:
    if len(rows) < expected:
        raise RunError(f"{directory / 'metrics.jsonl'} is missing rows: it has {len(rows)} of {expected}")


def read_checkpoint(directory: Path, config: dict[str, Any], name: str = "checkpoint.pt") -> dict[str, Any]:
    """A checkpoint of the run that `config` describes, on the CPU and in the current format."""
    with wrap_errors(f"{directory / name} is missing or damaged"), zipfile.ZipFile(directory / name) as archive:
        if member := archive.testzip():  # torch.load verifies no checksum
            raise ValueError(f"wrong checksum in {member}")
        checkpoint = torch.load(directory / name, map_location="cpu")
        script, run_id = checkpoint["script"], checkpoint["run_id"]
    if run_id != config["run_id"]:
        raise RunError(f"{directory / name} is from another run, of {script}.py")
    if script == "vg_ppo_continuous" and checkpoint.get("format_version") == 2:
        value_scale = checkpoint.pop("value_scale")  # format 2 held the critics' bins in this unit
        for key in "network.edges", "average.edges":
            checkpoint["critics"][key] *= value_scale["scale"]
        checkpoint["schedule"] = {"step_count": value_scale["step_count"], "noise_factor": torch.tensor(1.0)}
    return checkpoint if "format_version" in checkpoint else migrate_checkpoint(checkpoint, config)


def read_run[T](
    script: str | None, args_class: type[T], run_dir: str | Path, best: bool = False
) -> tuple[T, Spaces, dict[str, Any]]:
    """The flags, the spaces and the checkpoint of a run. With `best`, it is the one with the best evaluation."""
    config = read_config(directory := Path(run_dir).expanduser(), script)
    if best and not (directory / "best.pt").exists():
        raise RunError(f"{directory} has no best.pt, which a run keeps when --eval-interval is set")
    checkpoint = read_checkpoint(directory, config, "best.pt" if best else "checkpoint.pt")
    return decode_args(args_class, config), Spaces(checkpoint["spaces"]), checkpoint


def migrate_config(config: dict[str, Any], rows: list[Metrics]) -> dict[str, Any]:
    """Format 1 to 2. Format 1 recorded the script's hash alone, and its last row marked completion."""
    args, script = config["args"], config["script"]
    config |= {"format_version": 2, "sources": {f"{script}.py": config["source_hash"]}}
    if rows and "eval/episodic_return" in rows[-1] and "charts/SPS" not in rows[-1]:
        config["completed_rows"] = rows[-1]["global_step"] // rows[0]["global_step"] + 1
    if script == "fma_pg_tabular":
        args["scale_defaults"] = False
    if script == "vg_ppo_continuous":
        config["script"], args["target_kl"] = "vg_ppo_thesis", 0.0
        if args["mix"] == "adaptive":
            weights = [row["vg/weight"] for row in rows if "vg/weight" in row]
            args |= {"mix": "constant", "vg_weight": weights[-1] if weights else 0.0}
    return config


def migrate_checkpoint(old: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Format 1 to 2, but for Adam's moments, which `migrate_optimizer` converts once their shapes are known."""
    renames = {r"^models\.dynamics": "dynamics", r"^models\.outcome": "reward_model", r"\.free\.": ".residual_mlp."}
    renames |= {r"\.spread$": ".std_parameter", r"\.change\.": ".delta_statistics.", r"\.rewards\.": ".statistics."}
    renames |= {r"^scaler\.moments": "reward_scaler.statistics", r"^replay\.rows": "replay_buffer.transitions"}
    renames |= {r"^replay\.added": "replay_buffer.count", r"^sizes": "step_sizes", r"\.squares$": ".squared_norm_sum"}
    renames |= {r"\.visits$": ".visit_counts", r"\.arrivals$": ".transition_counts", r"\.payments$": ".reward_sums"}
    new: dict[str, Any] = {"torch_rng": old["rng"], "longest_episode": None}
    new |= zip(("iteration", "step", "seconds"), old["position"], strict=True)
    for path, value in (
        (f"{part}.{key}", x) for part in old if isinstance(old[part], dict) for key, x in old[part].items()
    ):
        for pattern, replacement in renames.items():
            path = re.sub(pattern, replacement, path)
        new.setdefault(path.partition(".")[0], {})[path.partition(".")[2]] = value
    agent, choices = new["agent"], new["agent"].pop("saved_choices", [])
    if "expert" in new:
        new["expert"] = {key: x for key, x in new["expert"].items() if key.startswith(("normalize.", "actor."))}
    if "dynamics" in new:
        new["dynamics"] |= {key: x for key, x in agent.items() if key.startswith("normalize.")}
        if "std_parameter" not in new["dynamics"]:  # it is the first of the model's parameters
            zeros = new["dynamics"]["std_parameter"] = torch.zeros(2, 1, len(agent["normalize.mean"]))
            moments = new["model_optimizer"]["moments"]
            new["model_optimizer"]["moments"] = torch.cat([torch.zeros(2, zeros.numel()), moments], 1)
    env_id = config["args"]["env_id"]
    try:  # format 1 did not store the spaces
        with make(env_id, config["args"]["env_kwargs"]) as env:
            return new | {"spaces": Spaces.from_env(env_id, env).state}
    except RunError as error:
        print(f"note: the policy takes flat observations and returns unscaled actions, since {error}", file=sys.stderr)
    observations = spaces.Box(-np.inf, np.inf, agent["normalize.mean"].shape)
    size = len([x for key, x in agent.items() if key.startswith("actor.")][-1])
    actions = spaces.MultiDiscrete(choices) if len(choices) else spaces.Box(-1, 1, (size,))
    return new | {
        "spaces": Spaces.from_env(env_id, SimpleNamespace(observation_space=observations, action_space=actions)).state
    }


def migrate_optimizer(optimizer: Any, old: dict[str, Any], networks: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held Adam's moments as flat vectors: in the parameters' order, but with `log_std` after the actor."""
    indices = {id(x): i for i, x in enumerate(x for group in optimizer.param_groups for x in group["params"])}
    named = [item for network in networks.values() for item in network.named_parameters() if id(item[1]) in indices]
    parameters = [x for _, x in sorted(named, key=lambda item: (item[0].startswith("critic."), item[0] == "log_std"))]
    state = {}
    for x, moments in zip(parameters, old["moments"].split([x.numel() for x in parameters], 1), strict=True):
        mean, square = (torch.empty_like(x).copy_(moment.view_as(x)) for moment in moments)
        state[indices[id(x)]] = {"step": old["steps"].float(), "exp_avg": mean, "exp_avg_sq": square}
    return optimizer.state_dict() | {"state": state}


def report(message: str) -> None:
    """Print a line. The reader may have exited, as `tee` does on Ctrl-C, and that must not stop a save."""
    try:
        print(message, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class TraceableAdam:
    """An Adam's `zero_grad` and `step`, by torch's functional API on its own state. `Adam.step` breaks a graph."""

    def __init__(self, optimizer: Any) -> None:
        if not isinstance(optimizer, torch.optim.Adam):
            raise RunError(f"--compile needs Adam or AdamW, not {type(optimizer).__name__}")
        self.param_groups = optimizer.param_groups
        self.states = [[optimizer.state.get(x, {}) for x in group["params"]] for group in self.param_groups]
        self.rates = torch.zeros(len(self.param_groups))  # a tensor, since each new float would recompile the graph
        self.rates_array = self.rates.numpy()

    def refresh_rates(self) -> TraceableAdam:
        self.rates_array[:] = [group["lr"] for group in self.param_groups]
        return self

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self) -> None:
        for group, states, rate in zip(self.param_groups, self.states, self.rates.unbind(), strict=True):
            pairs = [(x, state) for x, state in zip(group["params"], states, strict=True) if x.grad is not None]
            tensors: Any = [[x for x, _ in pairs], [x.grad for x, _ in pairs]]
            for name in "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step":
                tensors.append([state[name] for _, state in pairs if name in state])
            options = {name: group[name] for name in ("eps", "weight_decay", "decoupled_weight_decay", "amsgrad")}
            options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "maximize": group["maximize"]}
            options |= {"lr": rate, "foreach": False}
            with torch.no_grad():
                torch.optim.functional.adam(*tensors, **options)


class Run(ExitStack):
    """One run of `script`, which is a `__file__`. The directory is created by `iterate`, after every check.

    with Run(__file__, args, callback) as run:
        env = run.make_env(args.num_steps)
        for progress in run.iterate({"agent": agent}, {"optimizer": optimizer}):
            run.log(metrics)
        run.finish()
    """

    def __init__(self, script: str, args: Any, callback: Callback | None = None) -> None:
        super().__init__()
        check_limits(args)
        self.script, self.args, self.user_callback = Path(script), args, callback or (lambda metrics: None)
        self.flags: dict[str, Any] = encode_value(args)
        self.config: dict[str, Any] = {"format_version": FORMAT_VERSION, "script": self.script.stem}
        self.config["run_id"] = uuid.uuid4().hex[:8]
        name = "__".join([re.sub(r"[^\w-]", "_", args.env_id), self.script.stem, str(args.seed), time.strftime("%F")])
        self.directory = Path(args.run_dir or f"runs/{name}_{self.config['run_id']}").expanduser()
        self.has_state = (self.directory / "checkpoint.pt").exists() or bool(read_metrics(self.directory))
        self.input_files: dict[str, Path] = {}  # besides the code, what the result depends on
        self.env: Any = None
        self.tracker: Any = None
        self.iteration = self.step = self.stop_signal = self.longest_episode = 0
        self.seconds, self.best_return, self.info_keys = 0.0, -math.inf, set[str]()

    def __enter__(self) -> Run:
        with ExitStack() as stack:
            if "torch" in sys.modules:
                with wrap_errors(f"--device {self.flags.get('device')}"):
                    torch.zeros(1, device=self.flags.get("device")).item()
                torch.optim.SGD([torch.zeros(1)])  # it loads Triton, which crashes if OpenGL is loaded first
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)  # more would not speed up products this small, and could change their rounding
            stack.enter_context(seed_global_generators(self.args.seed, 0))
            self.reject_unused("--init-from", "init_log_std", "init_model_from", when=self.flags.get("init_from"))
            self.push(stack.pop_all())
        return self

    def reject_unused(self, cause: str, *names: str, when: object = True) -> None:
        """Refuse a new run that sets one of the flags `names`, which have no effect with `cause` when `when` holds."""
        for name in self.flags.keys() & names if when and not self.has_state else ():
            if name in vars(self.args).get("given_flags", ()) or self.flags[name] != getattr(type(self.args), name):
                raise RunError(f"{format_flag(name)} has no effect with {cause}")

    def compile[**P](self, take_step: Callable[Concatenate[Any, P], None]) -> Callable[Concatenate[Any, P], None]:
        """With --compile, `take_step(optimizer, ...)` as one graph, with its backward pass and its Adam step.

        It must be one: after a graph break, torch would drop the gradients and raise no error.
        """
        if not self.args.compile:
            return take_step
        with wrap_errors("--compile needs a working C++ compiler"):
            torch.compile(torch.neg)(torch.zeros(1))
        self.enter_context(torch._dynamo.config.patch(trace_autograd_ops=True))
        self.callback(torch.compiler.reset)  # or many runs in one process would exceed the limit on recompilations
        compiled_step, traceable = torch.compile(take_step, fullgraph=True, dynamic=False), dict[Any, TraceableAdam]()

        def take_compiled_step(optimizer: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
            if optimizer in traceable:
                compiled_step(traceable[optimizer].refresh_rates(), *args, **kwargs)
            else:  # the first step is eager, and creates the optimiser's state
                take_step(optimizer, *args, **kwargs)
                traceable[optimizer] = TraceableAdam(optimizer)

        return take_compiled_step

    def make_env(self, num_steps: int | None, floats_per_step: int = 256, discrete: bool | None = False) -> VectorEnv:
        """The training envs, for rollouts of `num_steps` or the time limit. `discrete=None` allows both kinds."""
        args = self.args
        if args.capture_video:
            with wrap_errors("--capture-video needs the video extra"):
                import imageio_ffmpeg  # noqa: F401
            with open_camera(args.env_id, args.env_kwargs, args.seed):
                pass
        self.env = env = VectorEnv(
            args.env_id, args.env_kwargs, args.num_envs, self.flags.get("num_threads", 1), bool(args.log_info)
        )
        self.callback(env.close)
        if discrete is not None and discrete != bool(env.spaces.choices):
            advice = (
                "continuous actions: use ppo_continuous.py" if discrete else "discrete actions: use ppo.py or a2c.py"
            )
            raise RunError(f"{args.env_id} has {advice}")
        if not (num_steps or env.time_limit):
            raise RunError(f"{args.env_id} has no time limit, so --num-steps is required")
        env.rollout_length = num_steps or env.time_limit
        self.batch_size = size = args.num_envs * int(env.rollout_length)
        env.check_storage(size, "--num-envs times --num-steps", floats_per_step + 4 * sum(env.spaces.choices))
        if self.flags.get("total_timesteps", size) < size:
            raise RunError(
                f"--total-timesteps {args.total_timesteps:g} is less than --num-envs times --num-steps ({size})"
            )
        if self.flags.get("num_minibatches", 1) > size:
            raise RunError(
                f"--num-minibatches {args.num_minibatches} is more than --num-envs times --num-steps ({size})"
            )
        self.physics = serialize_physics(env.task) if isinstance(env.sims, MujocoSims) else None
        return env

    def read_input(self, name: str, directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """The config and the checkpoint of the run that the flag `name` points to. Its spaces must fit the env's."""
        with wrap_errors(f"{format_flag(name)} {directory}"):
            checkpoint = read_checkpoint(directory, config := read_config(directory))
            theirs, ours = checkpoint["spaces"], self.env.spaces.state
            if any(theirs[key] != ours[key] for key in ("layout", "shape", "choices")):
                raise ValueError(
                    f"its spaces {theirs['text'][:110]} do not fit {self.args.env_id}'s {ours['text'][:110]}"
                )
        self.input_files[format_flag(name)] = directory / "checkpoint.pt"
        return config, checkpoint

    def initialize_networks(self) -> None:
        """Apply --init-from to every network that the other run has, or --init-model-from to `dynamics`."""
        for flag in filter(self.flags.get, ("init_from", "init_model_from")):
            config, checkpoint = self.read_input(flag, Path(self.flags[flag]).expanduser())
            required = "agent" if flag == "init_from" else "dynamics"
            with wrap_errors(f"the {required} in {format_flag(flag)} {self.flags[flag]} does not fit this run"):
                if config["args"].get("norm_obs", True) != self.flags.get("norm_obs", True):
                    raise ValueError("they differ in --norm-obs")
                if required not in checkpoint:
                    raise ValueError(f"{config['script']}.py trains none")
                for name in self.networks.keys() & checkpoint.keys() if flag == "init_from" else [required]:
                    self.networks[name].load_state_dict(checkpoint[name])

    def open_directory(self) -> None:
        """Lock the directory, and record the flags and the sources or check them against the record."""
        is_new = not self.has_state and not (self.directory / "config.json").exists()
        if is_new or "completed_rows" not in read_config(self.directory, str(self.script)):  # else it is only read
            if self.args.track:
                with wrap_errors("--track needs `wandb login`, or WANDB_MODE=offline"):
                    wandb.login()
            self.directory.mkdir(parents=True, exist_ok=True)
            try:
                self.enter_context(filelock.FileLock(self.directory / ".lock", timeout=0))
            except filelock.Timeout:
                raise RunError(f"run directory {self.directory} is locked by another process") from None
            except OSError:  # the file system has no flock
                self.enter_context(filelock.SoftFileLock(self.directory / ".soft_lock", timeout=0))
        files = find_sources(self.script, self.args.env_id) | self.input_files
        files |= {x: Path(x) for x in self.args.env_kwargs.values() if isinstance(x, str) and os.path.isfile(x)}
        sources = {name: compute_hash(files[name].read_bytes()) for name in sorted(files)}
        versions = {name: version(name) for name in ("torch", "gymnasium", "mujoco", "numpy")}
        if (self.directory / "config.json").exists():
            self.config = read_config(self.directory, str(self.script))
            saved = encode_value(decode_args(type(self.args), self.config))
            for name, value in self.flags.items():
                if name not in FREE_FLAGS and value != saved[name]:
                    hint = f"; to train for longer, start a new run with --init-from {self.directory}"
                    conflict = f"{format_flag(name)} {value} contradicts {saved[name]} in {self.directory}"
                    raise RunError(conflict + hint * (name in ("total_timesteps", "num_rounds")))
        recorded = self.config["sources"] if self.has_state else sources
        if changed := [name for name in sources if sources[name] != recorded.get(name)]:
            print(f"note: {', '.join(changed)} changed since {self.directory} was written", file=sys.stderr)
        if not self.has_state or (changed and "completed_rows" not in self.config):
            history = self.config.get("source_history", []) + [recorded] * bool(changed)
            source_hash = compute_hash(repr([*history, sorted(sources.values())]).encode())
            self.config |= {"source_hash": source_hash, "sources": recorded | sources, "source_history": history}
        self.config |= {"args": self.flags, "env_kwargs_repr": repr(self.args.env_kwargs), "versions": versions}

    def write_config(self) -> None:
        write_atomically(self.directory / "config.json", json.dumps(self.config, indent=2).encode())

    def restore_checkpoint(self) -> None:
        checkpoint = read_checkpoint(self.directory, self.config)
        with wrap_errors(f"{self.directory / 'checkpoint.pt'} does not fit this run"):
            for name, part in self.state.items():
                is_flat = checkpoint[name].keys() == {"moments", "steps"}
                part.load_state_dict(
                    migrate_optimizer(part, checkpoint[name], self.networks) if is_flat else checkpoint[name]
                )
        self.iteration, self.step, self.seconds = (checkpoint[name] for name in ("iteration", "step", "seconds"))
        self.longest_episode = checkpoint["longest_episode"] or getattr(self.env, "time_limit", 0) or 0
        self.enter_context(seed_global_generators(self.args.seed, 0, self.step))
        torch.set_rng_state(checkpoint["torch_rng"])
        if (self.directory / "best.pt").exists():
            self.best_return = read_checkpoint(self.directory, self.config, "best.pt")["eval_return"]

    def save_checkpoint(self, name: str = "checkpoint.pt", **extra: Any) -> None:
        parts = self.state if name == "checkpoint.pt" else self.networks
        checkpoint = {key: part.state_dict() for key, part in parts.items()} | extra
        if not all(x.isfinite().all() for x in checkpoint["agent"].values()):
            raise RunError(f"the agent's weights are not finite at step {self.step}; the last checkpoint is kept")
        checkpoint |= {key: self.config[key] for key in ("format_version", "script", "run_id")}
        checkpoint |= {key: getattr(self, key) for key in ("iteration", "step", "seconds", "longest_episode")}
        checkpoint |= {"torch_rng": torch.get_rng_state(), "spaces": self.env and self.env.spaces.state}
        with open(self.directory / "metrics.jsonl", "ab") as metrics:  # its rows must reach the disk first
            os.fsync(metrics.fileno())
        torch.save(checkpoint, content := io.BytesIO())
        if self.flags.get("device", "cpu") != "cpu":  # so that plain torch.load opens it on a machine with no GPU
            torch.save(torch.load(io.BytesIO(content.getvalue()), map_location="cpu"), content := io.BytesIO())
        write_atomically(self.directory / name, content.getvalue())

    def start(self) -> None:
        """Open the directory, restore or initialise the state, and start the envs and wandb."""
        if not self.has_state:
            self.initialize_networks()
        self.open_directory()
        if self.state and self.has_state:
            self.restore_checkpoint()
        rows, self.is_complete = read_metrics(self.directory), "completed_rows" in self.config
        check_row_count(self.directory, rows, self.config.get("completed_rows", self.iteration))
        # Rows after the checkpoint will be computed again. A script with no checkpoint recomputes, but keeps, them all.
        self.row_count = self.iteration if self.state else min(len(rows), self.iteration_count)
        if not self.is_complete:
            self.write_config()
            lines = (json.dumps(row) + "\n" for row in rows[: self.row_count])
            write_atomically(self.directory / "metrics.jsonl", "".join(lines).encode())
            if self.state and not self.has_state:
                self.save_checkpoint()
            if self.args.track:
                self.start_tracker()
        if self.env:
            self.env.reset(self.args.seed, self.step)
            # After a restart, short episodes end first. They would bias the mean return until a long one can end too.
            length = min(2 * self.longest_episode, self.env.time_limit or math.inf)
            self.env.log_from_step = self.step + self.env.num_envs * length
        report(f"run directory: {self.directory}")

    def start_tracker(self) -> None:
        with wrap_errors("wandb did not start (WANDB_MODE=offline needs no account)"):
            identity = self.config.get("wandb", {"id": self.config["run_id"]})
            options: Any = {"dir": self.directory, "name": self.directory.name, "resume": "allow"} | identity
            self.tracker = tracker = wandb.init(
                config=self.flags, allow_val_change=True, reinit="create_new", **options
            )
        self.push(lambda kind, *_: tracker.finish(int(kind is not None and issubclass(kind, Exception))))
        tracker.define_metric("*", step_metric="global_step")
        self.config["wandb"] = {"id": tracker.id, "project": tracker.project or None, "entity": tracker.entity or None}
        self.write_config()

    def iterate(self, networks: dict[str, Any], training_state: dict[str, Any], count: int = 0) -> Iterator[float]:
        """Before each iteration, yield the fraction of the run that is done. After it, log, save or stop.

        Checkpoints hold both dicts' objects by their `state_dict`, and --init-from loads `networks` alone.
        """
        self.networks, self.state = networks, networks | training_state
        self.iteration_count = count = count or int(self.args.total_timesteps) // self.batch_size
        self.start()
        step_size, save_time, recent_return = self.batch_size if self.env else 1, time.monotonic() + 60, math.nan
        tqdm.monitor_interval = 0  # its monitor thread, and the process behind its own lock, would outlive the run
        tqdm.set_lock(threading.RLock())
        bar = tqdm(total=count * step_size, initial=self.step, unit="step", unit_scale=True, disable=None)
        signals = self.enter_context(ExitStack())
        signals.callback(bar.close)
        for number in map(signal.Signals.__members__.get, ("SIGINT", "SIGTERM", "SIGHUP")):
            if number and (number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # as under nohup
                with suppress(ValueError):  # only the main thread may handle signals
                    signals.callback(signal.signal, number, signal.signal(number, self.request_stop))
        self.is_stopped = False
        while self.iteration < count and not self.is_stopped:
            start_time = time.monotonic()
            yield self.iteration / count
            self.seconds += time.monotonic() - start_time
            self.iteration, self.step = self.iteration + 1, self.step + step_size
            row = self.compute_row()
            if self.iteration > self.row_count:
                self.is_stopped = self.user_callback(self.write_row(row)) in (True,)
            self.is_stopped |= bool(self.stop_signal)
            if self.state and (self.is_stopped or self.iteration == count or time.monotonic() > save_time):
                self.save_checkpoint()
                save_time = time.monotonic() + 60
            if (latest := row.get("charts/episodic_return")) is not None:
                recent_return = latest if math.isnan(recent_return) else 0.7 * recent_return + 0.3 * latest
            status = "no episode has ended" if math.isnan(recent_return) else f"return {recent_return:.4g}"
            bar.set_postfix_str(status, refresh=False)
            bar.update(step_size)
            if bar.disable and 10 * self.iteration // count > 10 * (self.iteration - 1) // count:
                report(f"step {self.step}, {status}")
        signals.close()
        if self.is_stopped:
            report(f"stopped at step {self.step}; continue with --run-dir {shlex.quote(str(self.directory))}")
        if self.stop_signal:
            sys.exit(128 + self.stop_signal)

    def get_warmup_factor(self) -> float:
        """With --init-from, it rises to 1 in 20 iterations: a new Adam at its full rate would undo a trained policy."""
        return min(1, (self.iteration + 1) / 20) if self.args.init_from else 1

    def request_stop(self, number: int, _frame: object) -> None:
        """Stop after this iteration. A second Ctrl-C stops at once, and the last checkpoint is kept."""
        if self.stop_signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.stop_signal = number

    def log(self, metrics: Metrics) -> None:
        """Set this iteration's metrics: numbers, or tensors of one element."""
        self.metrics = {name: x.item() if hasattr(x, "item") else x for name, x in metrics.items()}

    def compute_row(self) -> Metrics:
        row = self.metrics | {"charts/SPS": round(self.step / self.seconds), "charts/seconds": round(self.seconds, 3)}
        if not self.env:
            return row
        if self.physics and self.physics != serialize_physics(self.env.task):
            raise RunError(
                "edits to env.task do not reach the simulations: register an env whose constructor makes them"
            )
        episodes, self.env.episodes = self.env.episodes, []
        self.longest_episode = max(self.longest_episode, *self.env.lengths.tolist(), *(x.length for x in episodes))
        columns = {"charts/episodic_return": [x.total_reward for x in episodes]}
        columns["charts/episodic_length"] = [x.length for x in episodes]
        self.info_keys.update(*(episode.info for episode in episodes))
        if episodes and not self.has_state and (missing := set(self.args.log_info) - self.info_keys):
            raise RunError(f"--log-info {missing.pop()} is not among the env's info keys: {sorted(self.info_keys)}")
        keys = {f"info/{key}": key for key in self.args.log_info}
        if "is_success" in self.info_keys:
            keys["charts/success_rate"] = "is_success"
        for name, key in keys.items():
            with wrap_errors(f"info[{key!r}] must be a number"):
                values = (float(np.asarray(x.info[key]).item()) for x in episodes if x.info.get(key) is not None)
                columns[name] = list(filter(math.isfinite, values))
        row = {name: float(np.mean(x)) if x else None for name, x in columns.items()} | row
        if self.args.eval_interval and self.iteration % self.args.eval_interval == 0:
            row["charts/eval_return"] = self.evaluate_agent()["eval/episodic_return"]
        return row | {"charts/episodes": len(episodes)}

    def write_row(self, row: Metrics) -> Metrics:
        row = {"global_step": self.step} | row
        for name, value in row.items():
            if value is not None and not math.isfinite(value):
                raise RunError(f"{name} is {value} at step {self.step}; the last checkpoint is kept")
        with open(self.directory / "metrics.jsonl", "a") as file:
            file.write(json.dumps(row) + "\n")
        if self.tracker:
            self.tracker.log({name: value for name, value in row.items() if value is not None})
        return row

    def evaluate_agent(self) -> Metrics:
        args, env = self.args, self.env
        task = self.networks["agent"].act, args.env_id, args.env_kwargs, args.eval_episodes, args.seed
        try:
            episodes = run_episodes(*task)
        except Exception:
            if args.num_envs > 1 or not hasattr(env, "sims"):
                raise
            env.close()  # the simulator may allow one instance; the training episode then restarts
            episodes = run_episodes(*task)
            env.open()
            env.reset(args.seed, self.step)
        returns = [episode.total_reward for episode in episodes]
        row = {"eval/episodic_return": float(np.mean(returns)), "eval/return_std": float(np.std(returns))}
        row |= {"eval/episodes": len(returns), "eval/cut_episodes": sum("is_cut" in x.info for x in episodes)}
        if successes := [bool(x.info["is_success"]) for x in episodes if "is_success" in x.info]:
            row["eval/success_rate"] = float(np.mean(successes))
        if args.eval_interval and not self.is_complete and row["eval/episodic_return"] > self.best_return:
            self.best_return = row["eval/episodic_return"]
            self.save_checkpoint("best.pt", eval_return=self.best_return)
        return row

    def finish(self, exact_return: float | None = None) -> None:
        """Evaluate the agent, unless a script with no env gives its `exact_return`, and record completion."""
        if self.is_stopped:
            return
        if self.env:
            self.env.close()
            row = self.evaluate_agent()
            mean, std, count, cut_count = list(row.values())[:4]
            note = f"; {cut_count} were cut at {MAX_EPISODE_LENGTH} steps" if cut_count else ""
            report(f"evaluation: return {mean:.5g} ± {std:.3g} over {count} episodes{note}")
        else:
            row = {"eval/episodic_return": exact_return}
            report(f"evaluation: exact return {exact_return:.6g}")
        if not self.is_complete:
            row = self.write_row(row)
            with open(self.directory / "metrics.jsonl", "ab") as metrics:
                os.fsync(metrics.fileno())
            self.config["completed_rows"] = self.iteration + 1
            self.write_config()
        if self.flags.get("capture_video"):
            path, args = self.directory / "evaluation.mp4", self.args
            record_video(self.networks["agent"].act, args.env_id, args.env_kwargs, args.seed, path)
            report(f"video: {path}")
        self.user_callback({"global_step": self.step} | row)
