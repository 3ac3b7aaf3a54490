"""Layers through which a gradient cannot grow: an orthogonal linear layer and modReLU. Only torch is needed.

From chapter 3 of "Long-Horizon Value Gradient Methods on Stiefel Manifold" (Ok, 2022).

    layer = Orthogonal(17, 64)
    optimizer = torch.optim.Adam(layer.parameters())
    ...
    optimizer.step()
    fold(layer)  # optional: it changes no output, and makes the next step several times cheaper
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Orthogonal(nn.Module):
    """A linear layer whose weight stays on the Stiefel manifold under any optimiser (eqs. 3.3 and 3.4).

    W = B exp(X − Xᵀ), cut to [out_features, in_features]

    The base B is a fixed orthogonal matrix and X is free. The exponential of a skew matrix is orthogonal, so W has
    orthonormal rows or columns, whichever are fewer. A square or widening layer keeps the length of its input; a
    narrowing one can only shorten it. With `identity`, W starts as the identity, padded with zeros.
    """

    base: Tensor
    folds: Tensor

    def __init__(self, in_features: int, out_features: int, bias: bool = True, identity: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        size = max(in_features, out_features)
        self.register_buffer("base", torch.eye(size) if identity else nn.init.orthogonal_(torch.empty(size, size)))
        self.register_buffer("folds", torch.tensor(0))
        self.x = nn.Parameter(torch.zeros(size, size))
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None

    @property
    def weight(self) -> Tensor:
        """Computed on each access: in a long recurrence, read it once and reuse it."""
        x, base = self.x, self.base
        folded = not x.count_nonzero()
        if self.out_features < self.in_features:
            base = base[: self.out_features]
        if folded and not (x.requires_grad and torch.is_grad_enabled()):
            return self.cut(base)  # a view, which the next fold changes
        skew = x - x.t()
        if folded:  # at X = 0, exp(A) and I + A have the same value and first derivative, so skip the exponential
            return torch.addmm(self.cut(base), base, self.cut(skew))
        return base @ self.cut(torch.matrix_exp(skew))

    def cut(self, matrix: Tensor) -> Tensor:
        return matrix[:, : self.in_features] if self.in_features < self.out_features else matrix

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)

    def fold(self) -> None:
        """B ← B exp(X − Xᵀ) and X ← 0, which leaves W as it is (Lezcano-Casado's dynamic trivialisation)."""
        x, base = self.x.detach(), self.base  # detached: this only changes how W is stored
        base += base @ skew_expm1(x - x.t())
        x.zero_()
        if self.folds.add_(1).item() % 20 == 0:  # one Newton-Schulz step undoes the rounding of the last 20 products
            base.copy_(torch.addmm(base, base @ base.T, base, beta=1.5, alpha=-0.5))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


def skew_expm1(skew: Tensor) -> Tensor:
    """exp(A) − I for a skew matrix A. After one optimiser step A is small, and two matrix products are enough:

    exp(A) − I ≈ A + A² / 2 + T / 6        T = A³ + A⁴ / 4

    That misses by at most ‖T‖^(5/3) / 120 in the Frobenius norm, and is used only if this is less than rounding.
    """
    square = skew @ skew
    tail = square @ skew.add(square, alpha=1 / 4)
    if torch.linalg.vector_norm(tail).item() ** (5 / 3) / 120 > torch.finfo(skew.dtype).eps * skew.shape[0] ** 0.5:
        return torch.matrix_exp(skew) - torch.eye(len(skew), device=skew.device)
    return skew.add(square, alpha=1 / 2).add_(tail, alpha=1 / 6)


def fold(network: nn.Module) -> None:
    """Fold every orthogonal layer of a network. Call it after the optimiser's step."""
    for layer in network.modules():
        if isinstance(layer, Orthogonal):
            layer.fold()


def modrelu(inputs: Tensor, bias: Tensor) -> Tensor:
    """(|x| + b) sign(x) where |x| + b ≥ 0, and 0 elsewhere (eq. 3.5). Its slope is 1 or 0, at x = 0 too."""
    sign = inputs.detach().sign()  # detached: it is piecewise constant
    return torch.addcmul(inputs, sign, bias) * (inputs.abs() >= -bias)


class ModReLU(nn.Module):
    """modReLU with a learned bias for each feature. It starts as the identity.

    The bias is reflected so that b ≤ 0. With b > 0 the function would jump at 0, which its Jacobian does not show.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(features))

    def forward(self, inputs: Tensor) -> Tensor:
        return modrelu(inputs, torch.where(self.bias > 0, -self.bias, self.bias))  # −|b| would have no gradient at 0
