import copy

import pytest
import torch
from torch import nn

import stiefel
import vg_ppo_thesis as vg

SHAPES = [(64, 17), (6, 64), (64, 64), (64, 376), (1, 64)]


def orthonormality_error(weight):
    short = weight if len(weight) <= weight.shape[1] else weight.T
    return (short @ short.T - torch.eye(len(short))).abs().max()


@pytest.mark.parametrize(
    ("shape", "optimizer", "folding"),
    [(shape, [torch.optim.AdamW, torch.optim.Adam][i % 2], True) for i, shape in enumerate(SHAPES)]
    + [
        (shape, [torch.optim.Adam, torch.optim.AdamW][i % 2], False)
        for i, shape in enumerate(SHAPES)
        if 376 not in shape
    ],
)
def test_the_weight_stays_orthonormal_while_it_learns(shape, optimizer, folding):
    layer, teacher = stiefel.Orthogonal(shape[1], shape[0]), stiefel.Orthogonal(shape[1], shape[0])
    optimizer, losses = optimizer(layer.parameters(), 3e-3), []
    inputs = torch.randn(32, shape[1])
    targets = teacher(inputs).detach()
    for _ in range(1000):
        optimizer.zero_grad()
        losses.append((layer(inputs) - targets).square().mean())
        losses[-1].backward()
        optimizer.step()
        if folding:
            stiefel.fold(layer)
    assert orthonormality_error(layer.weight) < 1e-4
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize("scale", [0, 0.3])
def test_value_and_gradient_match_torchs_parametrisation(scale, float64_default):
    theirs = nn.utils.parametrizations.orthogonal(nn.Linear(7, 7, bias=False), orthogonal_map="matrix_exp")
    ours, original = stiefel.Orthogonal(7, 7, bias=False), theirs.parametrizations.weight.original
    with torch.no_grad():
        ours.base.copy_(theirs.parametrizations.weight[0].base)
        original.copy_(ours.x.copy_(scale * torch.randn(7, 7).tril(-1)))
    inputs, pull = torch.randn(2, 5, 7)
    torch.testing.assert_close(ours(inputs), theirs(inputs))
    for layer in ours, theirs:
        layer(inputs).backward(pull)
    torch.testing.assert_close(ours.x.grad.tril(-1), original.grad.tril(-1))


@pytest.mark.parametrize("scale", [0, 0.3])
@pytest.mark.parametrize("sizes", [(3, 5), (5, 3)])
def test_gradcheck(sizes, scale, float64_default):
    layer = stiefel.Orthogonal(*sizes)
    inputs, x = torch.randn(2, sizes[0], requires_grad=True), (scale * torch.randn(5, 5)).requires_grad_()
    assert torch.autograd.gradcheck(lambda x, z: torch.func.functional_call(layer, {"x": x}, z), (x, inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rank", [1, 40])
def test_the_short_series_is_as_good_as_the_exponential_at_every_scale(dtype, rank):
    x = torch.randn(40, rank, dtype=dtype) @ torch.randn(rank, 40, dtype=dtype)
    for scale in [0, *torch.logspace(-5, 0, 40)]:
        skew = scale * (x - x.T) / x.norm()
        angles, vectors = torch.linalg.eigh(1j * skew.double())
        change = (vectors * (-1j * angles).expm1() @ vectors.mH).real
        ours, torchs = ((x - change).norm() for x in (stiefel.skew_expm1(skew), skew.matrix_exp() - torch.eye(40)))
        assert ours < torchs + torch.finfo(dtype).eps * 40**0.5


def test_folding_changes_no_output():
    layer, inputs = stiefel.Orthogonal(5, 9), torch.randn(4, 5)
    nn.init.normal_(layer.x)
    before = layer(inputs)
    layer.fold()
    assert not layer.x.any()
    torch.testing.assert_close(layer(inputs), before)


@pytest.mark.parametrize("shape", SHAPES)
def test_saved_and_copied_layers(shape):
    layer, inputs = stiefel.Orthogonal(shape[1], shape[0]), torch.randn(3, shape[1])
    nn.init.normal_(layer.x, std=0.01)
    before, twin, other = layer(inputs), copy.deepcopy(layer), stiefel.Orthogonal(shape[1], shape[0])
    other.load_state_dict(layer.state_dict())
    nn.init.normal_(layer.x)
    layer.fold()
    assert torch.equal(other(inputs), before)
    assert torch.equal(twin(inputs), before)
    assert not torch.allclose(layer(inputs), before)


def test_modrelu_by_hand():
    inputs = torch.tensor([-2.0, -0.2, 0.0, 0.2, 2.0], requires_grad=True)
    outputs = stiefel.modrelu(inputs, torch.tensor(-0.5))
    assert outputs.tolist() == [-1.5, 0, 0, 0, 1.5]
    assert torch.autograd.grad(outputs.sum(), inputs)[0].tolist() == [1, 0, 0, 0, 1]
    assert torch.autograd.grad(stiefel.ModReLU(5)(inputs).sum(), inputs)[0].tolist() == [1] * 5


def test_a_positive_bias_makes_no_jump():
    activation = stiefel.ModReLU(2)
    nn.init.constant_(activation.bias, 0.5)
    assert activation(torch.tensor([-1e-6, 1e-6])).tolist() == [0, 0]


@pytest.mark.parametrize("noise", [0, 0.01, 0.5])
def test_a_gradient_through_1000_steps_of_the_pure_model_never_grows(noise, float64_default):
    """With no bias in modReLU, and no rotation into the extra dimensions, it keeps its norm exactly."""
    core = vg.StiefelCore(6, 2).requires_grad_(False)
    core.state_in.x[:6, :6].normal_()
    core.state_out.x[:6, :6].normal_()
    for parameter in core.parameters():
        parameter += noise * torch.randn_like(parameter)
    states = [torch.randn(6, requires_grad=True)]
    for action in torch.randn(1000, 2):
        states.append(core(states[-1], action))
    norms = torch.stack(torch.autograd.grad(states[-1].sum(), states)).norm(dim=1)
    assert (norms[:-1] <= norms[1:] * (1 + 1e-9)).all()
    assert norms[0] == pytest.approx(6**0.5) if noise == 0 else norms[0] < 0.99 * 6**0.5
    for state, action in zip(states[::100], torch.randn(11, 2), strict=True):
        jacobian = torch.autograd.functional.jacobian(lambda x, action=action: core(x, action), state)
        assert 0.1 < torch.linalg.matrix_norm(jacobian, 2) <= 1 + 1e-9


@pytest.mark.parametrize("fold", [False, True])
def test_a_frozen_layer_has_the_same_weight(fold):
    layer = stiefel.Orthogonal(5, 9)
    layer.x.data.normal_()
    if fold:
        layer.fold()
    weight = layer.weight
    assert torch.equal(layer.requires_grad_(False).weight, weight)
