"""The start of a reverse chain: the user's noise and clusters, and the chain's arguments."""

import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from partita.data.raw import Samples
from partita.denoiser.denoiser import Denoiser
from partita.errors import PartitaError
from partita.processes.base import Kernel, Process
from partita.processes.chain import Merge, Predictor, Step, reverse_chain
from partita.runtime.rng import GeneratorLike
from partita.sampling.options import SamplingOptions


@dataclass(frozen=True)
class ChainSetup:
    """The arguments of `reverse_chain` for one batch of a model. Iterating runs the chain.

    Attributes:
        process: The model's process, from which other kernels can be built.
        decode: Converts the last step's `x`, (B, ...), to samples like the training data.
    """

    predictor: Predictor
    kernel: Kernel
    state: Tensor
    cluster: Tensor
    times: Tensor
    merge: Merge
    generator: GeneratorLike
    process: Process
    decode: Callable[[Tensor], Samples]

    def __iter__(self) -> Iterator[Step]:
        inputs = self.state, self.cluster, self.times, self.merge, self.generator
        return reverse_chain(self.predictor, self.kernel, *inputs)


class InitialValues:
    """The validated options `noise`, (N, ...), and `cluster`. Sample `i` gets the `i`-th."""

    def __init__(
        self, denoiser: Denoiser, options: SamplingOptions, starts_from_gaussians: bool
    ) -> None:
        self._denoiser = denoiser
        config = denoiser.config
        self._noise = noise = _convert_to_tensor("noise", options.noise)
        self._clusters = clusters = _convert_to_tensor("cluster", options.cluster)
        for name, value in (("noise", noise), ("cluster", clusters)):
            if value is not None and options.has_observations:
                raise PartitaError(f"`{name}` applies only without `fix` or observed values.")

        if noise is not None:
            if not starts_from_gaussians and config.process.name == "dirichlet":
                raise PartitaError(
                    "`noise` applies only to a chain that starts from Gaussian noise; got "
                    "process=dirichlet with recipe=published. Use `prepare_chain`."
                )
            if noise.shape[1:] != config.space.shape or not noise.isfinite().all():
                raise PartitaError(
                    f"`noise` must have finite values in the shape (n, "
                    f"{', '.join(map(str, config.space.shape))}); got shape {tuple(noise.shape)}."
                )
        if clusters is not None:
            is_integer = not clusters.is_floating_point() and clusters.dtype != torch.bool
            is_in_range = (clusters >= 0) & (clusters < config.cluster_count)
            if not (is_integer and clusters.ndim <= 1 and clusters.numel() and is_in_range.all()):
                raise PartitaError(
                    f"`cluster` must be one or several integers in [0, {config.cluster_count}); "
                    f"got {reprlib.repr(options.cluster)}."
                )

    def validate_count(self, count: int) -> None:
        if self._noise is not None and len(self._noise) != count:
            raise PartitaError(f"`noise` must have n={count} samples; got {len(self._noise)}.")

    def select_noise(self, start: int, count: int) -> Tensor | None:
        if self._noise is None:
            return None
        return _select_cyclically(self._noise, start, count).float().to(self._denoiser.device)

    def select_clusters(self, start: int, count: int) -> Tensor | None:
        if self._clusters is None:
            return None
        clusters = _select_cyclically(self._clusters.reshape(-1), start, count)
        return clusters.long().to(self._denoiser.device)

    def validate_classes(self, classes: np.ndarray, count: int) -> None:
        """Require that each cluster has training samples of its class in the cycle `classes`."""
        if (clusters := self.select_clusters(0, count)) is None:
            return
        indices = _select_cyclically(torch.from_numpy(classes), 0, count).to(clusters.device)
        for class_index, cluster in torch.stack([indices, clusters], 1).unique(dim=0):
            weights = self._denoiser.prior.get_cluster_weights(class_index[None])[0]
            if not weights[cluster]:
                name = self._denoiser.config.classes[class_index]
                raise PartitaError(
                    f"`cluster` must be one of {weights.nonzero().flatten().tolist()} for "
                    f"label={name!r}; got {int(cluster)}."
                )


def _convert_to_tensor(name: str, value: object) -> Tensor | None:
    if value is None:
        return None
    try:
        return value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(np.array(value))
    except TypeError, ValueError:
        raise PartitaError(f"`{name}` must be numbers; got {reprlib.repr(value)}.") from None


def _select_cyclically(values: Tensor, start: int, count: int) -> Tensor:
    return values[torch.arange(start, start + count) % len(values)]
