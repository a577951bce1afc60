"""A prior that is the empirical distribution of (class, cluster) pairs."""

import torch
from torch import Tensor

from partita.priors.base import ANY_CLASS, Assignment, Evidence, Prior
from partita.runtime import rng
from partita.runtime.rng import GeneratorLike


class CategoricalPrior(Prior):
    """`counts`, (C, K), is the number of training samples with each class and cluster."""

    counts: Tensor

    def __init__(self, class_count: int, cluster_count: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.ones(max(1, class_count), cluster_count))

    def fit(self, clusters: Tensor, classes: Tensor) -> None:
        pairs = classes * self.counts.shape[1] + clusters
        self.counts.copy_(pairs.bincount(minlength=self.counts.numel()).view_as(self.counts))

    @property
    def cluster_determines_class(self) -> bool:
        return bool((self.counts > 0).sum(0).max() <= 1)

    def get_class_counts(self) -> list[int]:
        return self.counts.long().sum(1).tolist()

    def get_cluster_weights(self, classes: Tensor | None) -> Tensor:
        return self.counts.sum(0, keepdim=True) if classes is None else self.counts[classes]

    def sample_classes(self, clusters: Tensor, generator: GeneratorLike) -> Tensor:
        return rng.sample_categorical(self.counts.T[clusters], generator)

    def sample(
        self,
        count: int,
        classes: Tensor | None,
        requires_classes: bool,
        generator: GeneratorLike,
        clusters: Tensor | None = None,
    ) -> Assignment:
        if clusters is not None:
            if classes is None and requires_classes:
                classes = self.sample_classes(clusters, generator)
            return Assignment(clusters, classes)
        if classes is None and requires_classes:
            classes = rng.sample_categorical(self.counts.sum(1).expand(count, -1), generator)
        weights = self.get_cluster_weights(classes).expand(count, -1)
        return Assignment(rng.sample_categorical(weights, generator), classes)

    def sample_posterior(self, evidence: Evidence, generator: GeneratorLike) -> Assignment:
        classes = evidence.classes
        is_unobserved = classes == ANY_CLASS
        counts = self.counts.clone()
        if evidence.excluded_class is not None:
            counts[evidence.excluded_class] = 0
        logits = counts.sum(0).where(is_unobserved[:, None], self.counts[classes]).log()
        if evidence.cluster_log_likelihood is not None:
            logits = logits + evidence.cluster_log_likelihood
        clusters = rng.sample_categorical(logits.softmax(1), generator)
        weights = counts.T[clusters].where(is_unobserved[:, None], self.counts.T[clusters])
        sampled_classes = rng.sample_categorical(weights, generator)
        return Assignment(clusters, sampled_classes.where(is_unobserved, classes))
