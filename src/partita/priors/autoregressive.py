"""A prior over a row's tokens, which together with its class and cluster are its DC-DPM cluster.

    p(c, k, c_1 … c_C) = p(c, k) · Π_j p(c_j | c, k, c_<j)

The network is trained mostly in this order, and partly in random ones. To condition on some tokens
it takes those first, and proposes a few rows. One of them is then chosen by its importance weight,
`p(row) / q(row)`, which corrects the errors of the less trained orders. Nothing is rejected.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from partita.data.vocabulary import CLASS_COLUMN, TokenRule, Vocabulary, create_unordered_column
from partita.nets.tokens import TokenNetwork
from partita.priors.base import ANY_CLASS, Assignment, Evidence
from partita.priors.categorical import CategoricalPrior
from partita.priors.domains import Domains
from partita.runtime import rng
from partita.runtime.rng import GeneratorLike

# The network's columns are the class, the cluster and then the vocabulary's.
_CLASS, _CLUSTER, _FIRST_TOKEN = 0, 1, 2
# Arc consistency can reach a contradiction only under a cyclic set of rules.
_MAX_ATTEMPTS = 8
_MAX_PROPOSAL_COUNT = 8
# A wider table gets fewer proposals, so that a row costs about this many cells.
_PROPOSED_CELL_COUNT = 256
_SCORING_BATCH_SIZE = 256


class _Proposal(NamedTuple):
    """`rows`, (B, 2 + C), their `log q`, (B,), and the mask of the contradictory ones, (B,)."""

    rows: Tensor
    log_probabilities: Tensor
    has_failed: Tensor


class AutoregressivePrior(CategoricalPrior):
    """The prior of a model with the classes `class_names`, whose codec has `vocabulary`."""

    is_sampled: Tensor

    def __init__(
        self, class_names: Sequence[object], cluster_count: int, vocabulary: Vocabulary
    ) -> None:
        super().__init__(len(class_names), cluster_count)
        self._columns = [*map(create_unordered_column, self.counts.shape), *vocabulary.columns]
        links = [
            link._replace(source=_FIRST_TOKEN + link.source, target=_FIRST_TOKEN + link.target)
            for link in vocabulary.links
        ]
        class_logits = None
        if ratios := vocabulary.class_log_ratios:
            table = np.pad(ratios, ((0, 1), (sum(self.counts.shape), 0)))
            class_logits = torch.tensor(table[_index_classes(vocabulary, class_names)]).float()
        self.network = TokenNetwork(self._columns, links, class_logits)
        self._rules = [_convert_rule(rule, vocabulary, class_names) for rule in vocabulary.rules]
        is_sampled = np.concatenate([column.is_sampled for column in self._columns])
        self.register_buffer("is_sampled", torch.from_numpy(is_sampled), persistent=False)

    @staticmethod
    def join_columns(classes: Tensor, clusters: Tensor, tokens: Tensor) -> Tensor:
        """Return the rows that `network` is trained on, (B, 2 + C)."""
        return torch.column_stack([classes, clusters, tokens])

    def sample(
        self,
        count: int,
        classes: Tensor | None,
        requires_classes: bool,
        generator: GeneratorLike,
        clusters: Tensor | None = None,
    ) -> Assignment:
        assignment = super().sample(count, classes, True, generator, clusters)
        return self._sample_tokens(assignment, generator)

    def _sample_tokens(self, assignment: Assignment, generator: GeneratorLike) -> Assignment:
        """Sample every token in the usual order, given the class and the cluster."""
        clusters, classes, _ = assignment
        assert classes is not None
        masks = list(self.is_sampled[None].split(self.network.inputs.sizes, 1))
        masks[_CLASS] = _build_mask(classes, self.counts.shape[0])
        masks[_CLUSTER] = _build_mask(clusters, self.counts.shape[1])
        order = range(_FIRST_TOKEN, len(masks))
        evidence = Evidence(classes, None)
        return _split_columns(self._propose(masks, self._rules, order, evidence, generator).rows)

    def sample_posterior(self, evidence: Evidence, generator: GeneratorLike) -> Assignment:
        assert evidence.token_mask is not None
        class_count, cluster_count = self.counts.shape
        is_unrestricted = evidence.token_mask == self.is_sampled[class_count + cluster_count :]
        if not evidence.avoids_missing and is_unrestricted.all():
            return self._sample_tokens(super().sample_posterior(evidence, generator), generator)
        masks = self._build_masks(evidence)
        pairs = self.counts.nonzero().cpu().numpy()
        states = np.arange(class_count), np.arange(cluster_count)
        rules = [*self._rules, TokenRule((_CLASS, _CLUSTER), states, pairs)]
        order = self._choose_order(masks, evidence)
        proposal_count = min(_MAX_PROPOSAL_COUNT, max(1, _PROPOSED_CELL_COUNT // len(masks)))
        proposals = [
            self._propose(masks, rules, order, evidence, generator) for _ in range(proposal_count)
        ]
        if proposal_count == 1:
            return _split_columns(proposals[0].rows)
        log_weights = torch.stack([self._compute_log_weights(p, evidence) for p in proposals], 1)
        choices = rng.sample_categorical(log_weights.softmax(1), generator)
        rows = torch.stack([proposal.rows for proposal in proposals], 1)
        return _split_columns(rows.take_along_dim(choices[:, None, None], 1)[:, 0])

    def find_violated_rule(self, evidence: Evidence) -> int | None:
        return Domains(self._build_masks(evidence), self._rules).violated_rule_index

    def _build_masks(self, evidence: Evidence) -> list[Tensor]:
        """Return the tokens, (B, V), that `evidence` allows in each of the network's columns."""
        assert evidence.token_mask is not None
        class_count, cluster_count = self.counts.shape
        token_masks = evidence.token_mask.split(self.network.inputs.sizes[_FIRST_TOKEN:], 1)
        any_cluster = _build_mask(torch.full_like(evidence.classes, ANY_CLASS), cluster_count)
        class_mask = _build_mask(evidence.classes, class_count)
        if evidence.excluded_class is not None:
            class_mask[:, evidence.excluded_class] &= evidence.classes != ANY_CLASS
        return [class_mask, any_cluster, *token_masks]

    def _choose_order(self, masks: list[Tensor], evidence: Evidence) -> list[int]:
        """Order the columns so that no choice ignores what is observed.

        A column that every row restricts to a range comes first, and then the cluster, which
        carries the evidence of the observed values. A column whose missingness a rule determines
        comes last, so that avoiding a missing cell does not bias the columns that determine it.
        """
        sampled = self.is_sampled.split(self.network.inputs.sizes)
        deferred = set()
        for rule in self._rules if evidence.avoids_missing else ():
            for column, states, allowed in zip(
                rule.columns, rule.states, rule.allowed.T, strict=True
            ):
                missing_token = self._columns[column].missing_token
                if missing_token is not None and states[missing_token] in allowed:
                    deferred.add(column)

        def get_priority(column: int) -> int:
            if column >= _FIRST_TOKEN and (masks[column] != sampled[column]).any(1).all():
                return 0
            return 1 if column == _CLUSTER else 3 if column in deferred else 2

        return sorted(range(len(masks)), key=get_priority)

    @torch.no_grad()
    def _compute_log_weights(self, proposal: _Proposal, evidence: Evidence) -> Tensor:
        losses = torch.cat(
            [self.network(rows) for rows in proposal.rows.split(_SCORING_BATCH_SIZE)]
        )
        log_weights = -losses - proposal.log_probabilities
        if (log_likelihood := evidence.cluster_log_likelihood) is not None:
            log_weights += log_likelihood.gather(1, proposal.rows[:, _CLUSTER, None])[:, 0]
        return log_weights

    def _propose(
        self,
        masks: list[Tensor],
        rules: list[TokenRule],
        order: Sequence[int],
        evidence: Evidence,
        generator: GeneratorLike,
    ) -> _Proposal:
        proposal = self._run_network(masks, rules, order, evidence, generator)
        for _ in range(_MAX_ATTEMPTS - 1):
            if not (has_failed := proposal.has_failed).any():
                break
            retried = self._run_network(masks, rules, order, evidence, generator)
            proposal = _Proposal(
                retried.rows.where(has_failed[:, None], proposal.rows),
                retried.log_probabilities.where(has_failed, proposal.log_probabilities),
                retried.has_failed & has_failed,
            )
        return proposal

    @torch.no_grad()
    def _run_network(
        self,
        masks: list[Tensor],
        rules: list[TokenRule],
        order: Sequence[int],
        evidence: Evidence,
        generator: GeneratorLike,
    ) -> _Proposal:
        """Sample the columns in `order`. A cell whose mask has one token is observed.

        Each of `masks` is (B, V), or (1, V) if all rows share it. The first is (B, V).
        """
        network = self.network
        tables = network.inputs.compute_table().split(network.inputs.sizes)
        output_layers = network.compute_output_layers()
        row_count = len(masks[0])
        rows = torch.stack([mask.byte().argmax(1).expand(row_count) for mask in masks])
        is_known = torch.stack([(mask.sum(1) == 1).expand(row_count) for mask in masks])
        context = tables[0].new_zeros(row_count, tables[0].shape[1])
        for table, tokens, is_observed in zip(tables, rows, is_known, strict=True):
            if is_observed.any():
                context += table[tokens] * is_observed[:, None]
        domains = Domains(masks, rules)
        was_contradictory = domains.is_contradictory.clone()

        log_probabilities = context.new_zeros(row_count)
        for column in order:
            if is_known[column].all():
                continue
            mask, missing_token = domains.masks[column], self._columns[column].missing_token
            is_open = mask.sum(1) > 1  # any other cell is observed, or determined by the rules
            indices = slice(None) if is_open.all() else is_open.nonzero()[:, 0]
            features = network.compute_features(context[None, indices], slice(column, column + 1))
            logits = network.compute_logits(
                features[0], column, output_layers[column], rows[:, indices], is_known[:, indices]
            )
            if isinstance(indices, Tensor):
                logits = logits.new_zeros(row_count, mask.shape[1]).index_copy_(0, indices, logits)
            if column == _CLUSTER and evidence.cluster_log_likelihood is not None:
                logits = logits + evidence.cluster_log_likelihood
            if evidence.avoids_missing and missing_token is not None:
                mask = mask.clone()
                mask[:, missing_token] &= mask.sum(1) == 1
            weights = logits.masked_fill(~mask, -torch.inf).softmax(1)
            rows[column] = rng.sample_categorical(weights, generator)
            log_probabilities += weights.gather(1, rows[column][:, None])[:, 0].log()
            domains.assign(column, rows[column])
            embeddings = tables[column].index_select(0, rows[column])
            context.addcmul_(embeddings, (~is_known[column, :, None]).to(context))
            is_known[column] = True
        has_failed = domains.is_contradictory & ~was_contradictory
        return _Proposal(rows.T, log_probabilities, has_failed)


def _split_columns(rows: Tensor) -> Assignment:
    return Assignment(rows[:, _CLUSTER], rows[:, _CLASS], rows[:, _FIRST_TOKEN:])


def _build_mask(indices: Tensor, size: int) -> Tensor:
    """Return the one-hot mask of `indices`, (B, `size`), which is all true for `ANY_CLASS`."""
    indices = indices[:, None]
    return (indices == torch.arange(size, device=indices.device)) | (indices == ANY_CLASS)


def _index_classes(vocabulary: Vocabulary, class_names: Sequence[object]) -> list[int]:
    """Return the vocabulary's index, or −1, of each class that remains after merging rare ones."""
    names = vocabulary.class_names
    return [names.index(name) if name in names else -1 for name in class_names]


def _convert_rule(
    rule: TokenRule, vocabulary: Vocabulary, class_names: Sequence[object]
) -> TokenRule:
    """Index the network's columns and classes."""
    class_indices = _index_classes(vocabulary, class_names)
    columns = tuple(_CLASS if c == CLASS_COLUMN else _FIRST_TOKEN + c for c in rule.columns)
    states = tuple(
        column_states[class_indices] if column == _CLASS else column_states
        for column, column_states in zip(columns, rule.states, strict=True)
    )
    return TokenRule(columns, states, rule.allowed)
