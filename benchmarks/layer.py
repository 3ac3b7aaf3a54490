"""Milliseconds for one Adam step of a square orthogonal layer on 256 rows. Run it with the peers' Python."""

import timeit
from collections.abc import Callable

import timing  # noqa: F401

import geotorch
import torch
from torch import nn

import stiefel


def time_step(layer: nn.Module, width: int, after: Callable[[nn.Module], None] = lambda _: None) -> list[float]:
    """For a new layer, and after 100 more steps. An exponential costs more once X has moved away from 0."""
    optimizer, (inputs, targets) = torch.optim.Adam(layer.parameters(), fused=True), torch.randn(2, 256, width)

    def step() -> None:
        optimizer.zero_grad()
        (layer(inputs) - targets).square().mean().backward()
        optimizer.step()
        after(layer)

    def best() -> float:
        calls = 20 if width < 512 else 4
        return 1000 * min(timeit.repeat(step, number=calls, repeat=7)) / calls

    new = best()
    timeit.timeit(step, number=100)
    return [new, best()]


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| Width | Ours, folding | torch | geotorch | Unconstrained | torch over ours | The same, for new layers |")
    print("|---" * 7 + "|")
    for width in 64, 128, 256, 512:
        torchs = nn.utils.parametrizations.orthogonal(nn.Linear(width, width), orthogonal_map="matrix_exp")
        geotorch.orthogonal(geos := nn.Linear(width, width), "weight")
        times = (
            time_step(stiefel.Orthogonal(width, width), width, stiefel.fold),
            *(time_step(x, width) for x in (torchs, geos, nn.Linear(width, width))),
        )
        at_first, later = (theirs / ours for ours, theirs in zip(*times[:2], strict=True))
        print(f"| {width} |", *(f"{x[1]:.3g} |" for x in times), f"{later:.1f} | {at_first:.1f} |")


if __name__ == "__main__":
    main()
