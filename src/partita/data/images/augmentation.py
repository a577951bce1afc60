"""Non-leaking geometric augmentation (Karras and others, 2022), as GDD uses it.

The network is conditioned on nine parameters that describe each image's transforms. All are zero
during sampling, so the transforms do not leak into the samples.
"""

import math

import torch
from torch import Generator, Tensor
from torch.nn.functional import affine_grid, grid_sample

from partita.runtime.hardware import get_constant

# The transform of each parameter: x-flip, y-flip, scale, rotation, anisotropy or translation.
_TRANSFORM_INDICES = [0, 1, 2, 3, 3, 4, 4, 5, 5]
# The standard deviation of log₂ of a scale factor.
_LOG2_SCALE_STD = 0.2
# The standard deviation of a translation, as a fraction of the image's side.
_TRANSLATION_STD = 1 / 8


def augment_images(
    x: Tensor, probability: float, bound: float, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Apply random transforms to each image.

    Args:
        x: The images, (B, C, H, W).
        probability: That of enabling each transform other than the x-flip, which is always
            enabled. An enabled flip is applied with probability 1/2.
        bound: The result is clipped to ±`bound`.
        generator: On the device of `x`.

    Returns:
        The transformed images, (B, C, H, W), and the transforms' parameters, (B, 9).
    """
    uniform = torch.rand(10, len(x), generator=generator, device=x.device)
    normal = torch.randn(4, len(x), generator=generator, device=x.device)
    scale, anisotropy, shift_x, shift_y = normal
    rotation_angle, anisotropy_angle = (2 * uniform[:2] - 1) * math.pi
    flip_x, flip_y = (uniform[2:4] < 0.5).float()
    is_enabled = uniform[4:] < probability
    is_enabled[0].fill_(True)
    values = [
        flip_x,
        flip_y,
        scale,
        rotation_angle.cos() - 1,
        rotation_angle.sin(),
        anisotropy * anisotropy_angle.cos(),
        anisotropy * anisotropy_angle.sin(),
        shift_x,
        shift_y,
    ]
    mask = torch.stack([is_enabled[index] for index in _TRANSFORM_INDICES])
    parameters = (torch.stack(values) * mask).T
    return apply_transforms(x, parameters).clamp(-bound, bound), parameters


def apply_transforms(x: Tensor, parameters: Tensor) -> Tensor:
    """Apply the affine transforms that `parameters` describe.

    The output at position p, measured from the centre, is the input at A p − t, where

        A = diag(1 − 2 f) R(θ) R(φ) diag(2^(−0.2 (s + a)), 2^(−0.2 (s − a))) R(φ)ᵀ,

    R is a rotation matrix, and t is (W t_x, H t_y) / 8.

    Args:
        x: The images, (B, C, H, W).
        parameters: (f_x, f_y, s, cos θ − 1, sin θ, a cos φ, a sin φ, t_x, t_y), (B, 9).
    """
    flip_x, flip_y, scale, cos_minus_one, sin, anisotropy_x, anisotropy_y, *shifts = parameters.T
    anisotropy = anisotropy_x.hypot(anisotropy_y)
    anisotropy_angle = anisotropy_y.atan2(anisotropy_x)
    axes = _build_rotation(anisotropy_angle.cos(), anisotropy_angle.sin())
    scales = 2 ** (_LOG2_SCALE_STD * torch.stack([scale + anisotropy, scale - anisotropy], 1))
    reflection = (1 - 2 * torch.stack([flip_x, flip_y], 1)).diag_embed()
    rotation = _build_rotation(cos_minus_one + 1, sin)
    linear = (reflection @ rotation @ axes / scales[:, None]) @ axes.mT
    # The grid spans [−1, 1] on both axes, whatever the aspect ratio.
    size = get_constant((x.shape[3], x.shape[2]), x.device)
    translation = -2 * _TRANSLATION_STD * torch.stack(shifts, 1)
    matrix = torch.cat([linear * size / size[:, None], translation[..., None]], 2)
    grid = affine_grid(matrix, list(x.shape), align_corners=False)
    return grid_sample(x, grid, "bicubic", "reflection", align_corners=False)


def _build_rotation(cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack([cos, -sin, sin, cos], 1).unflatten(1, (2, 2))
