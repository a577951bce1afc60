"""The sampling loop, for every process, kernel and merge."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple, Protocol

from torch import Tensor

from partita.processes.base import Belief, Chain, Kernel, Moments
from partita.runtime import rng
from partita.runtime.rng import GeneratorLike


class Prediction(Protocol):
    """The result of one denoiser call on a batch of states, before the clusters are chosen.

    It represents the posterior of the clean data as a mixture over `K` clusters:

        p(x | state_t) = Σ_k p(k | state_t) p(x | state_t, k)
    """

    def cluster_weights(self) -> Tensor:
        """Return `p(k | state_t)`, (B, K)."""

    def belief(self, cluster: Tensor, moments: Moments) -> Belief:
        """Return the moments of `p(x | state_t, k)`.

        Args:
            cluster: Each sample's cluster index `k`, (B,).
            moments: The moments that the result must have.
        """


# A denoiser: maps a state, (B, ...), and its time, (), to a prediction.
type Predictor = Callable[[Tensor, Tensor], Prediction]
# Maps a prediction and the previous cluster indices, (B,), to the indices for this step.
type Merge = Callable[[Prediction, Tensor, GeneratorLike], Tensor]


def fixed_class(prediction: Prediction, cluster: Tensor, generator: GeneratorLike) -> Tensor:
    """Keep each sample in its initial cluster (DC-DPM, Algorithms 4 and 6).

    Args:
        prediction: The prediction at this step; unused.
        cluster: The previous cluster indices, (B,), which are returned.
        generator: Unused.
    """
    return cluster


def label_diffusion(prediction: Prediction, cluster: Tensor, generator: GeneratorLike) -> Tensor:
    """Resample each cluster index at every step (DC-DPM, Algorithms 3 and 5).

        k ~ p(k | state_t)

    Args:
        prediction: The prediction at this step.
        cluster: The previous cluster indices, (B,); unused.
        generator: The source of random values.

    Returns:
        The new cluster indices, (B,).
    """
    return rng.sample_categorical(prediction.cluster_weights(), generator)


class Step(NamedTuple):
    """One denoiser call of a reverse chain.

    Attributes:
        state: The state on which the denoiser was called, (B, ...).
        x: The estimate of the clean data, (B, ...). In the last step it is the final sample.
        cluster: Each sample's cluster index, (B,).
    """

    state: Tensor
    x: Tensor
    cluster: Tensor


def reverse_chain(
    predictor: Predictor,
    kernel: Kernel,
    state: Tensor,
    cluster: Tensor,
    times: Tensor,
    merge: Merge = fixed_class,
    generator: GeneratorLike = None,
) -> Iterator[Step]:
    """Run a reverse chain, with one call of `predictor` at each of `times`.

    From each time `t` to the next, `s`:

        k = merge(predictor(state_t, t), k),  state_s ~ p(state_s | state_t, k)

    Args:
        predictor: The denoiser, which maps a state and its time to a `Prediction`.
        kernel: The reverse transition `p(state_s | state_t, k)`.
        state: The state at `times[0]`, (B, ...).
        cluster: The initial cluster indices `k`, (B,).
        times: Decreasing times in [0, 1], (T,).
        merge: Chooses the cluster indices at each step: `fixed_class` or `label_diffusion`.
        generator: The source of random values.

    Yields:
        A `Step` for each time, after the kernel has stepped from that time. The last one's `x` is
        the sample.
    """
    chain = Chain(state)
    for t, s in pairwise([*times, None]):
        assert t is not None
        prediction = predictor(chain.state, t)
        cluster = merge(prediction, cluster, generator)
        belief = prediction.belief(cluster, Moments.MEAN if s is None else kernel.moments)
        if s is None:
            yield Step(chain.state, kernel.finish(chain, belief, t, generator), cluster)
        else:
            step = Step(chain.state, belief.mean, cluster)
            chain = kernel.step(chain, belief, t, s, generator)
            yield step
