"""The README's animation: the first seconds of the committed Walker2d-v4 expert."""

import experiment
from PIL import Image

import envs
import ppo_continuous as ppo


def main() -> None:
    agent = ppo.load(experiment.HERE.parent / "experts" / "Walker2d-v4")
    frames = []
    with envs.open_camera("Walker2d-v4", {"width": 240, "height": 180}, seed=1) as (env, render):
        for step in range(600):
            env.step_in_env_form(agent.act(env.obs))
            if step >= 300 and step % 5 == 0:
                frames.append(Image.fromarray(render()).quantize(48))
    frames[0].save(experiment.HERE / "walker.gif", save_all=True, append_images=frames[1:], duration=40, loop=0)


if __name__ == "__main__":
    main()
