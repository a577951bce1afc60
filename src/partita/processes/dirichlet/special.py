"""The Bregman divergence of `lnΓ`, stable in float32. Every Dirichlet KL is a sum of these.

    G(a, b) = lnΓ(b) − lnΓ(a) − (b − a)ψ(a)

That formula cancels catastrophically when `b` is near a large `a`, so it is never evaluated. Two
steps of the recurrence `G(a, b) = u − log(1 + u) + G(a + 1, b + 1)`, with `u = (b − a)/a`, move
both arguments to where Stirling's series is accurate, and the series is differenced analytically.
The relative error is under 2e-5.
"""

from typing import Any

import torch
from torch import Tensor

from partita.runtime.hardware import apply_in_chunks

_RECURRENCE_STEP_COUNT = 2
# The series for `atanh w` is used while `w²` is at most this.
_MAX_SERIES_SQUARE = 0.01


def compute_lgamma_divergence(a: Tensor, b: Tensor, difference: Tensor) -> Tensor:
    """Compute `G(a, b)` elementwise, with gradients for `a` and `b`.

    Args:
        a: Positive values.
        b: Positive values, in the shape of `a`.
        difference: `b − a`, computed without cancellation. It gets no gradient.
    """
    return _LgammaDivergence.apply(a, b, difference.detach())


class _LgammaDivergence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor, difference: Tensor) -> Tensor:
        context.save_for_backward(a, b, difference)
        return apply_in_chunks(_compute_value, a, b, difference)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        a, b, difference = context.saved_tensors
        grad_a = grad_b = None
        if context.needs_input_grad[0]:
            grad_a = apply_in_chunks(_compute_derivative_a, a, difference).mul_(grad_output)
        if context.needs_input_grad[1]:
            grad_b = _compute_derivative_b(a, b, difference) * grad_output
        return grad_a, grad_b, None


def _compute_value(a: Tensor, b: Tensor, difference: Tensor) -> Tensor:
    total = torch.zeros_like(difference)
    for _ in range(_RECURRENCE_STEP_COUNT):
        w, remainder = _split_log_ratio(a, b, difference)
        total.addcdiv_(w.mul_(difference), a).sub_(remainder)
        a, b = a + 1, b + 1
    w, remainder = _split_log_ratio(a, b, difference)
    u = difference / a
    inverse_a, inverse_b = a.reciprocal(), b.reciprocal()
    total.addcmul_(w, difference.add(u, alpha=0.5)).addcmul_(remainder, b.sub_(0.5))
    # The contribution of the terms 1/(12z) and −1/(360z³) of Stirling's series.
    tail = (inverse_a + inverse_b).square_().addcmul_(inverse_a, inverse_a, value=2).sub_(30)
    return total.addcmul_(tail, inverse_b.mul_(u).mul_(u), value=-1 / 360)


def _split_log_ratio(a: Tensor, b: Tensor, difference: Tensor) -> tuple[Tensor, Tensor]:
    """Return `w` and `r` with `log(b/a) = 2 atanh w = 2w + r`. Only `2w` cancels in `G`."""
    w = difference / (a + b)
    square = w * w
    series = (square * (2 / 5)).add_(2 / 3).mul_(square).mul_(w)
    # A float mask: on a CPU, `lerp` is faster than `where`.
    uses_log = square.gt_(_MAX_SERIES_SQUARE)
    return w, series.lerp_((b / a).log_().sub_(w, alpha=2), uses_log)


def _compute_derivative_a(a: Tensor, difference: Tensor) -> Tensor:
    """Compute `∂G/∂a = −(b − a)ψ′(a)`, in an order that does not overflow for tiny `a`."""
    inverse = (a + 2).reciprocal_()
    square = inverse * inverse
    # ψ′(a + 1), from the asymptotic series of ψ′(a + 2).
    trigamma = (square / 42).sub_(1 / 30).mul_(square).add_(1 / 6).mul_(inverse).add_(0.5)
    trigamma.mul_(square).add_(inverse).add_((a + 1).pow_(-2))
    return trigamma.mul_(difference).addcdiv_(difference / a, a).neg_()


def _compute_derivative_b(a: Tensor, b: Tensor, difference: Tensor) -> Tensor:
    """Compute `∂G/∂b = ψ(b) − ψ(a)`, from `G(a, b) + G(b, a) = (b − a)(ψ(b) − ψ(a))`."""
    divergence = compute_lgamma_divergence(a, b, difference)
    symmetrized = divergence + compute_lgamma_divergence(b, a, -difference)
    return (symmetrized / difference).where(difference != 0, 0.0)
