"""What sampling, class selection and completion require of a prior."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from partita.runtime.rng import GeneratorLike

# The class index of a sample whose class is not specified.
ANY_CLASS = -1


class Assignment(NamedTuple):
    """The discrete part of a batch of samples, on which their reverse chain is conditioned.

    Attributes:
        cluster: The cluster indices, (B,).
        classes: The class indices, (B,), unless they are left to be sampled after the chain.
        tokens: The tokens of each row of a table, (B, C), if its codec has any.
    """

    cluster: Tensor
    classes: Tensor | None
    tokens: Tensor | None = None

    def append_tokens(self, x: Tensor) -> Tensor:
        """Return what a codec decodes: the values `x`, followed by any tokens."""
        return x if self.tokens is None else torch.cat([x, self.tokens.to(x.dtype)], 1)


class Evidence(NamedTuple):
    """What is observed of the discrete part of a batch.

    Attributes:
        classes: The class indices, (B,), with `ANY_CLASS` where there is none.
        cluster_log_likelihood: `log p(observed values | k)` up to a constant per row, (B, K).
        token_mask: The tokens that agree with the observed cells, (B, ΣV).
        avoids_missing: Whether a cell may be missing only where a constraint requires it.
        excluded_class: A class that a sample has only if it is observed.
    """

    classes: Tensor
    cluster_log_likelihood: Tensor | None
    token_mask: Tensor | None = None
    avoids_missing: bool = False
    excluded_class: int | None = None


class Prior(nn.Module, ABC):
    """The distribution of a sample's cluster `k`, its class `c` and any tokens.

    Cluster and class indices have shape (B,). Unlabelled data has the single class 0.
    """

    @abstractmethod
    def fit(self, clusters: Tensor, classes: Tensor) -> None:
        """Fit `p(k, c)` to the cluster and class of each training sample."""

    @property
    @abstractmethod
    def cluster_determines_class(self) -> bool:
        """Whether every cluster lies within one class."""

    @abstractmethod
    def get_class_counts(self) -> list[int]:
        """Return the number of training samples in each class."""

    @abstractmethod
    def get_cluster_weights(self, classes: Tensor | None) -> Tensor:
        """Return unnormalised `p(k | c)`, (B, K); or `p(k)`, (1, K), if `classes` is `None`."""

    @abstractmethod
    def sample_classes(self, clusters: Tensor, generator: GeneratorLike) -> Tensor:
        """Sample from `p(c | k)`."""

    @abstractmethod
    def sample(
        self,
        count: int,
        classes: Tensor | None,
        requires_classes: bool,
        generator: GeneratorLike,
        clusters: Tensor | None = None,
    ) -> Assignment:
        """Sample `count` assignments, given `classes` and `clusters` where not `None`.

        Without `requires_classes`, the result may leave the classes unsampled.
        """

    @abstractmethod
    def sample_posterior(self, evidence: Evidence, generator: GeneratorLike) -> Assignment:
        """Sample an assignment, with its class, for each partly observed sample."""

    def find_violated_rule(self, evidence: Evidence) -> int | None:
        """Return the index of a rule of the vocabulary that `evidence` makes unsatisfiable."""
        return None
