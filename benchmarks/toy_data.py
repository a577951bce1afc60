"""The five two-dimensional data sets of DC-DPM's Table 4, and the kernel that scores them."""

from functools import reduce

import numpy as np
from torch import Tensor

from partita.errors import PartitaError
from partita.evaluation.distances import KernelFunction

COMPONENT_COUNTS = {"circles": 2, "moons": 2, "pinwheel": 5, "checkerboard": 8, "gaussians": 8}

# Lower exponents would produce denormal numbers, which are very slow.
_MIN_EXPONENT = -60


def sample_toy_set(name: str, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Sample `count` points of the data set `name`, a key of `COMPONENT_COUNTS`.

    Returns:
        The points, (N, 2), and the index of each one's component, (N,).
    """
    if name not in COMPONENT_COUNTS:
        raise PartitaError(f"`name` must be one of {', '.join(COMPONENT_COUNTS)}; got {name!r}.")
    generator = np.random.default_rng(seed)
    component = generator.integers(COMPONENT_COUNTS[name], size=count)
    uniform = generator.random(count)
    # Points are complex numbers here, so that a rotation is a product.
    noise = generator.normal(size=count) + 1j * generator.normal(size=count)
    match name:
        case "circles":
            points = 3 * (np.exp(2j * np.pi * uniform) / (1 + component) + 0.08 * noise)
        case "moons":
            arc = np.exp(1j * np.pi * uniform)
            points = 2 * (np.where(component, 1 + 0.5j - arc, arc) + 0.1 * noise) - 1 - 0.2j
        case "pinwheel":
            radius = 1 + 0.3 * noise.real
            angle = 2 * np.pi * component / 5 + 0.25 * np.exp(radius)
            points = 2 * (radius + 0.1j * noise.imag) * np.exp(1j * angle)
        case "checkerboard":
            row = component // 2
            corner = 2 * (component % 2) + row % 2 + 1j * row
            points = 2 * (corner + uniform + 1j * generator.random(count)) - 4 - 4j
        case _:
            points = (4 * np.exp(1j * np.pi * component / 4) + 0.5 * noise) / np.sqrt(2)
    return np.column_stack([points.real, points.imag]), component


def build_laplace_kernel(bandwidth: float) -> KernelFunction:
    """Build `k(x, y) = exp(−‖x − y‖₁ / bandwidth)`, which maps (N, D) and (M, D) to (N, M)."""

    def compute_kernel(x: Tensor, y: Tensor) -> Tensor:
        # For few dimensions this is twice as fast as `torch.cdist`.
        pairs = zip(x.T, y.T.contiguous(), strict=True)
        distances = reduce(Tensor.add_, ((a[:, None] - b).abs_() for a, b in pairs))
        return distances.div_(-bandwidth).clamp_min_(_MIN_EXPONENT).exp_()

    return compute_kernel
