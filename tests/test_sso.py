import shutil

import pytest
import torch
from helpers import (
    ROOT,
    assert_error_line,
    read_rows,
    run_main,
    run_small,
)
from torch import nn

import sso_imitation as sso


@pytest.fixture
def regression(float64_default):
    inputs, labels = torch.randn(30, 4) * torch.tensor([1, 2, 3, 4]), torch.randn(30, 1)
    return nn.Linear(4, 1, bias=False), inputs, labels, lambda z: (z - labels).square().sum() / 2


@pytest.mark.parametrize("eta", [0.1, 1.0])
def test_one_inner_step_is_gradient_descent(regression, eta):
    model, inputs, labels, loss = regression
    theta = model.weight.detach().T.clone()
    alpha = sso.sso(model, inputs, loss, lambda *_: eta, m=1, alpha=1.0)
    torch.testing.assert_close(model.weight.T, theta - alpha * inputs.T @ (inputs @ theta - labels))
    assert 1e-5 < alpha < 1


@pytest.mark.parametrize("eta", [0.5, 1.0])
def test_many_inner_steps_are_newtons(regression, eta):
    model, inputs, labels, loss = regression
    theta = model.weight.detach().T.clone()
    sso.sso(model, inputs, loss, lambda *_: eta, m=2000, alpha=1.0)
    newton = torch.linalg.solve(inputs.T @ inputs, inputs.T @ (inputs @ theta - labels))
    torch.testing.assert_close(model.weight.T, theta - eta * newton, atol=1e-6, rtol=0)


def test_it_lifts_out_for_another_loss():
    model, inputs = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2)), torch.randn(100, 2)
    classes, alpha, losses = (inputs.prod(1) > 0).long(), 1.0, []

    def loss(logits):
        return nn.functional.cross_entropy(logits, classes, reduction="sum")

    for _ in range(20):
        alpha = sso.sso(model, inputs, loss, lambda *_: 2.0, 10, alpha)  # the loss is 1/2-smooth
        losses.append(loss(model(inputs)).item())
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2


def test_target_steps_by_hand():
    z, adagrad = torch.ones(2, 1), sso.StepSizes("adagrad", 1.0)
    assert sso.StepSizes("line-search", 1.0)(lambda x: 4 * x.square().sum(), z, 8 * z) == 1 / 8
    assert [adagrad(None, z, size * z) for size in (3, 4)] == pytest.approx([1 / 3, 1 / 5])


@pytest.mark.parametrize(
    "flags",
    [
        "--learner linear --target-step constant",
        "--target-step adagrad --env-id Walker2d-v4",
        "--optimizer sgd",
        "--optimizer adam",
        "--optimizer adagrad",
    ],
)
def test_each_learner_and_optimiser_fits_the_expert(flags):
    assert run_small("sso_imitation", f"--inner-steps 40 --behaviour expert {flags} --run-dir run") is None
    assert read_rows("run")[-2]["losses/fitted"] < read_rows("run")[0]["losses/imitation"] / 5


def test_a_useless_expert_is_refused():
    assert run_small("ppo_continuous", "--env-id Pendulum-v1 --env-kwargs g=2.0 --run-dir expert") is None
    assert_error_line(run_small("sso_imitation", "--env-id Pendulum-v1 --expert expert"), "--env-kwargs", "'g': 2.0")
    assert "at step" in run_small("ppo_continuous", "--critic-learning-rate 1e25 --run-dir untrained")
    assert_error_line(run_small("sso_imitation", "--env-id Pendulum-v1 --expert untrained"), "step 0")


def test_a_run_opens_after_its_expert_has_moved(capsys):
    shutil.copytree(ROOT / "experts" / "Hopper-v4", "expert")
    assert run_small("sso_imitation", "--expert expert --run-dir run") is None
    evaluation = capsys.readouterr().out.splitlines()[-1]
    shutil.rmtree("expert")
    assert run_main("sso_imitation", "--run-dir run") is None
    assert capsys.readouterr().out.splitlines()[-1] == evaluation


def test_any_ppo_run_directory_is_an_expert():
    assert run_small("ppo_continuous", "--run-dir 'my expert'") is None
    assert run_small("sso_imitation", "--env-id Pendulum-v1 --expert 'my expert'") is None


def test_a_wrong_or_missing_expert_is_refused():
    assert_error_line(
        run_main("sso_imitation", f"--env-id HalfCheetah-v4 --expert '{ROOT}/experts/Walker2d-v4'"),
        "trained on Walker2d",
    )
    assert_error_line(run_main("sso_imitation", "--env-id Pendulum-v1"), "--expert")
