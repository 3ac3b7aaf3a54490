"""A whole project on a user's env, from an installed wheel: sweep, table, fine-tuning, best policy and export."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, read_rows

EXPORT = """
import json, torch, ppo_continuous
assert "installed" in ppo_continuous.__file__
agent, obs = ppo_continuous.load("tuned", best=True), torch.tensor([[-0.8], [0.5]], dtype=torch.float64)
torch.export.save(torch.export.export(agent, (obs,)), "policy.pt2")
print(json.dumps(agent.act(obs.numpy()).ravel().tolist()))
"""
DEPLOY = """
import json, sys, torch
sys.modules.update(dict.fromkeys(["envs", "gymnasium", "mujoco", "ppo_continuous"]))  # importing one now fails
obs = torch.tensor([[-0.8], [0.5]], dtype=torch.float64)
print(json.dumps(torch.export.load("policy.pt2").module()(obs).ravel().tolist()))
"""


def run_command(*words):
    env = os.environ | {"PYTHONPATH": str(Path("installed").absolute())}
    result = subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_project_from_the_first_sweep_to_an_exported_policy():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "tests", "build", "*.egg-info"))
    run_command("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", "dist", "./source")
    run_command("-m", "pip", "install", "--no-deps", "--no-index", "--target", "installed", *Path("dist").iterdir())
    shutil.rmtree("source")
    recipes = (ROOT / "docs" / "recipes.md").read_text()
    Path("my_env.py").write_text(next(x for x in re.findall(r"```python\n(.*?)```", recipes, re.S) if "register" in x))

    flags = ["--num-envs", "8", "--num-steps", "50", "--num-minibatches", "2", "--total-timesteps", "8000"]
    grid = ["--scripts", "ppo_continuous", "--env-ids", "my_env:Slider-v0", "--seeds", "1", "2"]
    run_command("installed/bin/vg-sweep", *grid, "--", *flags)
    run_command("installed/bin/vg-curves", "runs/sweep", "--label", "PPO, ours", "--csv", "table.csv")
    (row,) = csv.DictReader(Path("table.csv").read_text().splitlines())
    assert (row["label"], row["seeds"]) == ("PPO, ours", "2")
    assert float(row["mean"]) > -10  # standing still gives −25

    source = next(Path("runs/sweep").glob("ppo_continuous*"))
    flags += ["--env-id", "my_env:Slider-v0", "--env-kwargs", "speed=0.2", "--total-timesteps", "1200"]
    run_command(
        "installed/bin/ppo-continuous", *flags, "--init-from", source, "--eval-interval", "1", "--run-dir", "tuned"
    )
    assert read_rows("tuned")[0]["charts/episodic_return"] > -10
    assert read_rows("tuned")[-1]["eval/success_rate"] > 0.5

    expected = json.loads(run_command("-c", EXPORT))
    assert expected[0] > 0 > expected[1]
    assert json.loads(run_command("-c", DEPLOY)) == pytest.approx(expected, abs=1e-6)
