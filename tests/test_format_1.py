"""Run directories that commit c0f74db wrote. format_1/generate.py describes them."""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_error_line,
    read_files,
    read_final_return,
    read_rows,
    run_main,
)

import envs
import vg_ppo_continuous

FIXTURES = ROOT / "tests" / "format_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
WITH_POLICY = [name for name in EXPECTED if "tabular" not in name]


def copy_fixture(name):
    """Returns the script that opens it."""
    shutil.copytree(FIXTURES / name, "run")
    return name.removesuffix(".finished").replace("vg_ppo_continuous", "vg_ppo_thesis")


@pytest.mark.parametrize("name", WITH_POLICY)
def test_the_policy_acts_as_it_did(name):
    script = copy_fixture(name)
    scale = 2 if envs.read_config(Path("run"))["args"]["env_id"] == "Pendulum-v1" else 1
    for module in {script, name.removesuffix(".finished")}:
        actions = importlib.import_module(module).load("run").act(np.array(EXPECTED[name]["obs"]))
        np.testing.assert_allclose(actions.reshape(3, -1), scale * np.array(EXPECTED[name]["actions"]), atol=1e-6)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_plots_resumes_and_evaluates(name, capsys):
    script, files, rows = copy_fixture(name), read_files("run"), read_rows("run")
    assert run_main("curves", "run --metric charts/SPS") is None
    assert ("unfinished" in capsys.readouterr().out) != name.endswith(".finished")
    assert run_main(script, "--run-dir run") is None
    assert read_rows("run")[: len(rows)] == rows
    assert [row["global_step"] / rows[0]["global_step"] for row in read_rows("run")] == [1, 2, 3, 4, 4]
    assert read_files("run") == files if name.endswith(".finished") else envs.read_config(Path("run"))["completed_rows"]
    assert run_main(script, "--run-dir run") is None
    printed_return = float(capsys.readouterr().out.split("return ")[-1].split()[0])
    assert printed_return == pytest.approx(read_final_return(), rel=0.05 if name.endswith(".finished") else 1e-4)


@pytest.mark.parametrize("name", WITH_POLICY)
def test_each_parameter_gets_its_own_adam_moments(name, monkeypatch):
    script, restore, pairs = copy_fixture(name), envs.Run.restore_checkpoint, []

    def restore_and_record(run):
        restore(run)
        for optimizer in (part for part in run.state.values() if isinstance(part, torch.optim.Adam)):
            assert optimizer.state
            pairs.extend([x.norm().item(), state["exp_avg"].norm().item()] for x, state in optimizer.state.items())

    monkeypatch.setattr(envs.Run, "restore_checkpoint", restore_and_record)
    assert run_main(script, "--run-dir run") is None
    for pair in EXPECTED[name]["moments"]:
        assert np.isclose(pairs, pair, rtol=1e-5, atol=1e-12).all(1).any(), pair


def test_the_adaptive_mix_resumes_as_a_constant_at_its_last_weight():
    copy_fixture("vg_ppo_continuous")
    path = Path("run/metrics.jsonl")
    path.write_text('"vg/weight": 0.25'.join(path.read_text().rsplit('"vg/weight": 0.0', 1)))
    assert_error_line(run_main("vg_ppo_continuous", "--run-dir run"), "python vg_ppo_thesis.py --run-dir run")
    assert run_main("vg_ppo_thesis", "--run-dir run") is None
    assert [row["vg/weight"] for row in read_rows("run")[:-1]] == [0, 0.25, 0.25, 0.25]
    assert vg_ppo_continuous.load("run").act([1, 0, 0]).shape == (1,)


def test_a_policy_loads_without_its_env(capsys):
    copy_fixture("ppo_continuous")
    path = Path("run/config.json")
    path.write_text(path.read_text().replace("Pendulum-v1", "gone:Task-v0"))
    actions = importlib.import_module("ppo_continuous").load("run").act(EXPECTED["ppo_continuous"]["obs"])
    np.testing.assert_allclose(actions, EXPECTED["ppo_continuous"]["actions"], atol=1e-6)
    assert "unscaled actions" in capsys.readouterr().err
