"""The network input of the published Dirichlet recipe: standardised logits of the parts."""

import torch
from torch import Tensor

_QUANTILE_COUNT = 16
# This keeps a part below 1, so that its logit is finite.
_MAX_LOG_PART = -1e-7


class LogitStandardizer:
    """Standardises `logit z` by its mean and variance for uniformly distributed data.

    Given `x`, a part is `z ~ Beta(a, b)` with `a = ηKαx` and `b = ηK − a`, so

        E[logit z] = ψ(a) − ψ(b),  Var[logit z] = ψ′(a) + ψ′(b)

    These are integrated over quantiles of `x`, once for each type of part. A type is a group size
    together with whether the group is closed.

    Args:
        group_sizes: The size `K` of each part's group, (D,).
        is_closed: Whether each part's group is closed, (D,).
        scale: The process's `scale`.
        shift: The process's `shift`.
    """

    def __init__(self, group_sizes: Tensor, is_closed: Tensor, scale: float, shift: float) -> None:
        types, self._type_indices = (2 * group_sizes.long() + is_closed).unique(return_inverse=True)
        self._sizes = (types[:, None] // 2).float()
        is_closed_type = types[:, None] % 2 == 1
        quantiles = (torch.arange(_QUANTILE_COUNT, device=types.device) + 0.5) / _QUANTILE_COUNT
        proportions = 1 - quantiles ** (1 / (self._sizes - 1))  # quantiles of Beta(1, K − 1)
        self._masses = shift + scale * (self._sizes * proportions).where(is_closed_type, quantiles)

    def standardize_logits(self, log_parts: Tensor, eta: float, eta_alpha: Tensor) -> Tensor:
        """Map `log z`, (B, D), to standardised `logit z`, given `η` and `ηα`, (B, 1) or (1, 1)."""
        logits = log_parts - (-log_parts.clamp_max(_MAX_LOG_PART).expm1()).log()
        a = eta_alpha[..., None] * self._masses
        b = eta * self._sizes - a
        means = a.digamma() - b.digamma()
        variance = (a.polygamma(1) + b.polygamma(1)).mean(-1) + means.var(-1, correction=0)
        centered = logits - means.mean(-1)[:, self._type_indices]
        return centered * variance.rsqrt()[:, self._type_indices]
