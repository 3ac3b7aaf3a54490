"""Writes these fixtures. It runs the scripts of commit c0f74db: `python generate.py CHECKOUT_OF_THAT_COMMIT`.

expected.json holds what that commit gives: the loaded policy's actions, and the norm of each parameter's first Adam
moment beside the parameter's own norm.
"""

import importlib
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

sys.path.insert(0, sys.argv[1])
os.chdir(Path(__file__).parent)
SMALL = "--num-envs 2 --num-steps 8 --eval-episodes 2"
PENDULUM = f"--env-id Pendulum-v1 --env-kwargs max_episode_steps=10 {SMALL} --total-timesteps 64 --num-threads 1"
HOPPER = f"--env-id Hopper-v4 --env-kwargs max_episode_steps=10 {SMALL} --num-threads 1"
RUNS = {
    "ppo_continuous": f"{PENDULUM} --update-epochs 1",
    "sppo_continuous": f"{HOPPER} --total-timesteps 64 --update-epochs 1 --eta 0.3",
    "vg_ppo_continuous": f"{PENDULUM} --update-epochs 1 --model-steps 1",
    "vg_ppo_continuous.finished": f"{HOPPER} --total-timesteps 64 --model stiefel --mix linear",
    "svg_continuous": f"{PENDULUM} --model-steps 1",
    "a2c": f"--env-id CartPole-v1 {SMALL} --total-timesteps 64",
    "vg_markov": f"--env-id DecisionCorridor-v0 {SMALL} --total-timesteps 64",
    "sso_imitation": f"{HOPPER} --num-rounds 4 --inner-steps 2 --optimizer adam --learner linear",
    "fma_pg_tabular": "--num-iterations 4",
    "fma_pg_tabular.finished": "--num-iterations 4 --env-id FrozenLake-v1",
}


def generate_run(name, flags):
    module, optimizers = importlib.import_module(name.removesuffix(".finished")), []
    sys.argv[1:] = [*flags.split(), "--run-dir", name]
    if "tabular" in name:
        module.main()
        if not name.endswith("finished"):
            path = Path(name, "metrics.jsonl")
            path.write_text("".join(path.read_text().splitlines(True)[:2]))
        return {}
    log, moments = module.Run.log, []

    def log_and_stop(run, metrics):
        log(run, metrics)
        optimizers[:] = run.parts.values()
        if run.iteration == 1 and not name.endswith("finished"):
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(module.Run, "log", log_and_stop), suppress(SystemExit):
        module.main()
    adams = [x for part in optimizers for x in (part if isinstance(part, tuple) else [part]) if hasattr(x, "vector")]
    for parameter in (x for part in optimizers if hasattr(part, "parameters") for x in part.parameters()):
        for adam in adams:
            if parameter.untyped_storage().data_ptr() == adam.vector.untyped_storage().data_ptr():
                moment = adam.mean[parameter.storage_offset() :][: parameter.numel()]
                moments.append([parameter.norm().item(), moment.norm().item()])
    args = module.parse_args()
    env = module.envs.VectorEnv(args.env_id, {}, 3, allow_discrete=True)
    env.reset(0)
    return {"obs": env.obs.tolist(), "actions": module.load(name).act(env.obs).tolist(), "moments": moments}


Path("expected.json").write_text(json.dumps({name: generate_run(name, flags) for name, flags in RUNS.items()}) + "\n")
