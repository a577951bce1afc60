"""Random sampling from explicit generators, which leaves the global state untouched.

A `GeneratorLike` is one generator, or one for each equal block of the batch. With a generator for
each block, a sample's random values do not depend on the rest of the batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Generator, Tensor

type GeneratorLike = Generator | Sequence[Generator] | None


def derive_seed(seed: int, *path: int | str) -> int:
    """Derive an independent seed for each `path`, such as `("denoiser", 17)`.

    Saved models and checkpoints depend on the strings in `path`, so they must never change.
    """
    key = [int.from_bytes(part.encode()) if isinstance(part, str) else part for part in path]
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64)[0])


def create_generator(seed: int, *path: int | str, device: torch.device | str = "cpu") -> Generator:
    return Generator(device).manual_seed(derive_seed(seed, *path))


@contextmanager
def fork_global_rng(
    seed: int, *path: int | str, device: torch.device | str = "cpu"
) -> Iterator[None]:
    """Seed the global generator of `device` temporarily, for layers that take no generator."""
    device = torch.device(device)
    state = create_generator(seed, *path, device=device).get_state()
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        if accelerators:
            torch.get_device_module(device).set_rng_state(state, device)
        else:
            torch.set_rng_state(state)
        yield


def sample_normal(like: Tensor, generator: GeneratorLike) -> Tensor:
    """Sample standard normal values with the shape, dtype and device of `like`."""
    return _sample_by_block(_sample_normal, like, generator)


def sample_uniform(like: Tensor, generator: GeneratorLike) -> Tensor:
    """Sample uniformly on (0, 1], so that the logarithm is finite."""
    return _sample_by_block(_sample_uniform, like, generator)


def sample_categorical(weights: Tensor, generator: GeneratorLike) -> Tensor:
    """Sample one index, (B,), for each row of the unnormalised `weights`, (B, K)."""
    cumulative = weights.cumsum(-1)
    total = cumulative[:, -1:]
    return torch.searchsorted(cumulative, sample_uniform(total, generator) * total).squeeze(-1)


def sample_log_gamma(concentration: Tensor, generator: GeneratorLike) -> Tensor:
    """Sample logarithms of unit-rate gamma variates, finite for any positive `concentration`."""
    sample = _sample_log_gamma_vectorized if concentration.is_cpu else _sample_log_gamma
    return _sample_by_block(sample, concentration, generator)


def _sample_by_block(
    sample: Callable[[Tensor, Generator | None], Tensor], like: Tensor, generator: GeneratorLike
) -> Tensor:
    if not isinstance(generator, Sequence):
        return sample(like, generator)
    blocks = like.unflatten(0, (len(generator), -1))
    return torch.cat([sample(*pair) for pair in zip(blocks, generator, strict=True)])


def _sample_normal(like: Tensor, generator: Generator | None) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, device=like.device, generator=generator)


def _sample_uniform(like: Tensor, generator: Generator | None) -> Tensor:
    below_one = torch.rand(like.shape, dtype=like.dtype, device=like.device, generator=generator)
    return below_one.neg_().add_(1)


def _sample_log_gamma(concentration: Tensor, generator: Generator | None) -> Tensor:
    # Gamma(a) = Gamma(a + 1) · U^(1/a), and only the second factor can underflow.
    boosted = torch._standard_gamma(concentration + 1, generator)
    return boosted.log() + _sample_uniform(concentration, generator).log() / concentration


def _sample_log_gamma_vectorized(concentration: Tensor, generator: Generator | None) -> Tensor:
    """Run one round of Marsaglia and Tsang's method, as PyTorch's CPU sampler is a scalar loop.

    An accepted proposal is an exact sample, so any method can replace the few rejected ones.
    """
    mode = concentration - 1 / 3
    noise = _sample_normal(concentration, generator)
    step = (9 * mode).rsqrt_().mul_(noise)
    log_cube = step.log1p().mul_(3)
    excess = (step + 3).mul_(step).add_(3).mul_(step).sub_(log_cube)
    log_acceptance = noise.square_().mul_(0.5).addcmul_(mode, excess, value=-1)
    is_accepted = _sample_uniform(concentration, generator).log_() < log_acceptance
    is_accepted &= concentration >= 1
    result = mode.log_().add_(log_cube)
    rejected = is_accepted.logical_not_().nonzero(as_tuple=True)
    result[rejected] = _sample_log_gamma(concentration[rejected], generator)
    return result
