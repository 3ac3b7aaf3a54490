"""Small envs that show one behaviour each. Scripts reach them as `toy_envs:Count3-v0` and so on."""

import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Count(gym.Env):
    """Observes [t], pays 1 a step, and ends at t = `length`. It returns the same array every time."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, length=3, terminate=False, truncate=True):
        self.length, self.terminate, self.truncate = length, terminate, truncate
        self.obs = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[0] = 0
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        end = bool(self.obs[0] == self.length)
        return self.obs, 1.0, end and self.terminate, end and self.truncate, {}


class DictObs(gym.Env):
    """Dict observations, and actions in Box(0, 10), which it records."""

    observation_space = spaces.Dict({"x": spaces.Box(-1, 1, (2,)), "mode": spaces.Discrete(3)})
    action_space = spaces.Box(0, 10, (1,))
    recorded_actions = []  # noqa: RUF012

    def get_obs(self):
        return {"x": self.np_random.uniform(-1, 1, 2).astype(np.float32), "mode": 1}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.get_obs(), {}

    def step(self, action):
        self.recorded_actions.append(float(action[0]))
        return self.get_obs(), -abs(float(action[0]) - 7), False, False, {}


class NonFinite(Count):
    """After `after` steps, its observation or its reward is `value`."""

    def __init__(self, quantity="reward", value="nan", after=20):
        super().__init__()
        self.quantity, self.value, self.steps_remaining = quantity, np.nan if value == "nan" else np.inf, after

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps_remaining -= 1
        if self.steps_remaining < 0:
            obs, reward = (obs * self.value, reward) if self.quantity == "observation" else (obs, self.value)
        return obs, reward, *rest


class Images(Count):
    observation_space = spaces.Box(0, 255, (84, 84, 3), np.uint8)


gym.register("Count3-v0", Count)
gym.register("DictObs-v0", DictObs, max_episode_steps=5)
gym.register("NonFinite-v0", NonFinite)
gym.register("Images-v0", Images)


class Sign(gym.Env):
    """One-step episodes that observe a sign. The best action is sign / 2 and pays 0; action 0 pays −0.5."""

    def __init__(self, scale=1.0, offset=0.0, generator="own", bound=1.0, obs_shape=(1,), reward_scale=1.0):
        self.scale, self.offset, self.generator, self.reward_scale = scale, offset, generator, reward_scale
        self.observation_space = spaces.Box(-np.inf, np.inf, tuple(obs_shape), np.float64)
        self.action_space = spaces.Box(-bound, bound, (1,))

    def get_obs(self):
        return np.full(self.observation_space.shape, self.offset + self.scale * self.sign)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.legacy_generator = np.random.RandomState(seed)  # it accepts 32 bits
        generators = {"own": self.np_random.random, "legacy": self.legacy_generator.rand, "numpy": np.random.rand}
        generators |= {"python": random.random, "torch": lambda: torch.rand(()).item()}
        self.sign = 1 if generators[self.generator]() < 0.5 else -1
        return self.get_obs(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert abs(action[0]) < 1000
        error = abs(float(action[0]) - self.sign / 2)
        return self.get_obs(), -self.reward_scale * error, True, False, {"is_success": error < 0.1, "error": error}

    def differentiable_reward(self, obs, action, next_obs):
        return -(action - (obs - self.offset) / (2 * self.scale)).abs().sum(-1)


class DiscreteSign(Sign):
    """It pays 1 for the action that `sign` selects."""

    def __init__(self, kind="offset", **kwargs):
        super().__init__(**kwargs)
        self.action_space, self.best_actions = {
            "offset": (spaces.Discrete(3, start=4), {-1: 4, 1: 6}),
            "multi": (spaces.MultiDiscrete([2, 3], start=[1, -1]), {-1: [1, 1], 1: [2, -1]}),
            "binary": (spaces.MultiBinary(2), {-1: [0, 1], 1: [1, 0]}),
        }[kind]

    def step(self, action):
        assert self.action_space.contains(action)
        return self.get_obs(), float(np.array_equal(action, self.best_actions[self.sign])), True, False, {}


class Scenarios(Count):
    """Episode i pays i mod 10, so ten episodes average 4.5."""

    episode_index = -1

    def reset(self, *, seed=None, options=None):
        self.episode_index += 1
        return super().reset(seed=seed)

    def step(self, action):
        return self.obs, float(self.episode_index % 10), True, False, {}


class Exclusive(Count):
    """A process may have one open instance."""

    open_count = 0

    def __init__(self):
        assert Exclusive.open_count == 0
        super().__init__()
        Exclusive.open_count += 1

    def close(self):
        Exclusive.open_count -= 1


class TwoLengths(Count):
    """Episodes last 15 or 300 steps, with equal probability, so the mean return is 157.5."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.choice([15, 300])
        return result


class Malformed(Count):
    def __init__(self, defect):
        super().__init__()
        self.defect = defect

    def step(self, action):
        obs, reward, *rest = super().step(action)
        results = {
            "reward": (obs, None, *rest),
            "shape": (np.zeros(3), reward, *rest),
            "tuple": (obs, reward, False, {}),
        }
        return results[self.defect]


class Drawn(Count):
    metadata = {"render_modes": ["rgb_array"], "render_fps": None}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.zeros((32, 32, 3), np.uint8)


class Brightened(gym.Wrapper):
    metadata = Drawn.metadata

    def __init__(self, render_mode=None):
        super().__init__(Drawn(render_mode))

    def render(self):
        return super().render() + 200


def make_low_gravity_hopper(read_spec=True):
    env = gym.make("Hopper-v4")
    if read_spec:
        assert env.spec.max_episode_steps == 1000
    env.unwrapped.model.opt.gravity[2] = -1.62
    return env


for env_class in Sign, DiscreteSign, Scenarios, Exclusive, Malformed, Brightened:
    gym.register(f"{env_class.__name__}-v0", env_class)
gym.register("TwoLengths-v0", TwoLengths, max_episode_steps=300)
gym.register("LowGravityHopper-v0", make_low_gravity_hopper)
