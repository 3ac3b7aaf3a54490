"""--compile changes the speed alone."""

import copy
from pathlib import Path

import pytest
import torch
from helpers import FLAGS, assert_error_line, read_untimed_rows, run_small, run_until_signal, start_process

import envs


def test_a_compiled_run_has_the_same_metrics_across_a_resume():
    """The later rows depend on the weights, so they would differ if a gradient, a rate or Adam's state were lost."""
    for directory, flag in ("eager", ""), ("compiled", "--compile"):
        run_until_signal("ppo_continuous", f"{flag} --run-dir {directory}")
        assert run_small("ppo_continuous", f"{flag} --run-dir {directory}") is None
    for compiled, eager in zip(read_untimed_rows("compiled"), read_untimed_rows("eager"), strict=True):
        assert compiled == pytest.approx(eager, abs=1e-3)
    actual, expected = (torch.load(f"{directory}/checkpoint.pt") for directory in ("compiled", "eager"))
    torch.testing.assert_close(actual["agent"], expected["agent"], atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(actual["optimizer"]["state"], expected["optimizer"]["state"], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        (torch.optim.Adam, {"fused": True, "eps": 0.1}),
        (torch.optim.Adam, {"amsgrad": True, "betas": (0.5, 0.6), "weight_decay": 0.3, "maximize": True}),
        (torch.optim.AdamW, {"weight_decay": 0.3}),
    ],
)
def test_traceable_adam_takes_the_steps_of_torchs(optimizer_class, options):
    """The rates change at each step, and the second parameter never has a gradient."""

    def train(parameters, is_traceable):
        optimizer = stepper = optimizer_class([{"params": parameters[:2]}, {"params": parameters[2:]}], **options)
        for step in range(6):
            for index, group in enumerate(optimizer.param_groups):
                group["lr"] = (1 + index) / (5 + step)
            if is_traceable and step == 1:
                stepper = envs.TraceableAdam(optimizer)
            if stepper is not optimizer:
                stepper.refresh_rates()
            stepper.zero_grad()
            (parameters[0].sin() * parameters[2]).sum().backward()
            stepper.step()
        return parameters, optimizer.state_dict()["state"]

    initial = [torch.nn.Parameter(torch.linspace(-1, end, 3)) for end in (1, 2, 3)]
    torch.testing.assert_close(train(copy.deepcopy(initial), True), train(copy.deepcopy(initial), False))


def test_another_optimizer_is_refused():
    with pytest.raises(envs.RunError, match="--compile needs Adam or AdamW, not SGD"):
        envs.TraceableAdam(torch.optim.SGD([torch.zeros(1)]))


def test_a_missing_compiler_is_reported_before_the_run_starts():
    environment = {"CXX": "/none", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}
    process = start_process("ppo.py", f"{FLAGS['ppo']} --compile --run-dir run", environment)
    assert_error_line(process.communicate()[0].splitlines()[-1], "--compile", "C++ compiler")
    assert process.returncode == 1
    assert not Path("run").exists()
