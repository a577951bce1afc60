"""Sampling a table's rows: with fixed or observed cells, at a depth, or with a planted effect."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import batched, starmap

import numpy as np
import pandas as pd
import torch
from msgspec import structs
from numpy.typing import ArrayLike

from partita.data.columns.base import FloatArray
from partita.data.raw import Data, RawData
from partita.data.tables.censored_cells import CensoredCells
from partita.data.tables.depths import resample_to_depth, validate_depths
from partita.data.tables.effects import Effect
from partita.data.tables.estimates import find_fractional_columns
from partita.data.tables.filling import fill_missing_labels
from partita.data.tables.fixed_cells import FixedCells
from partita.data.tables.mixed_codec import AnyTableCodec, MixedTableCodec, PartialRows
from partita.data.tables.partial import describe_target, parse_partial_rows
from partita.errors import PartitaError, prefix_errors
from partita.priors.base import ANY_CLASS, Evidence
from partita.runtime import rng
from partita.sampling.base import DataSampler
from partita.sampling.conditioning import Observations
from partita.sampling.estimates import DEFAULT_DRAW_COUNT, estimate_rows
from partita.sampling.sampler import Block, Sampler

PLANTED_GROUP_COLUMN = "planted_group"

_DONOR_COUNT = 512
_RANGE_DONOR_COUNT = 8192
_CENSORING_DONOR_COUNT = 4096
# pandas and Arrow have a fixed cost for each column of a batch, which several blocks share.
_MAX_BLOCKS_PER_BATCH = 16
_MAX_CELLS_PER_BATCH = 2**22


class TableSampler(DataSampler):
    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler)
        options, codec = sampler.options, self.config.codec
        assert isinstance(codec, AnyTableCodec)
        self._codec = MixedTableCodec.wrap(codec)
        self._schema = schema = codec.schema
        self._fixed = FixedCells.parse(self._codec, options.fix) if options.fix else None
        if self._fixed is not None:
            self._reject_contradictions(self._fixed)
        self._effect = Effect(schema, options.plant) if options.plant else None

        self._depths = None if options.depth is None else validate_depths(options.depth)
        self._resampled_groups = []
        if options.depth is not None:
            self._resampled_groups = [group for group in schema.compositions if group.total is None]
            if not self._resampled_groups:
                raise PartitaError("The option `depth` applies only to a table of counts.")

        self._planted_class = None
        if options.plant_in is not None:
            if not options.plant:
                raise PartitaError("--plant-in requires an effect. Give one as --plant PART=FOLD.")
            self._planted_class = sampler.classes.get_index(options.plant_in, "within")

        changed_groups = self._resampled_groups + (
            self._effect.compositions if self._effect else []
        )
        if changed_groups:
            self._schema = schema.widen_integers()
        fixed_columns = set() if self._fixed is None else self._fixed.column_indices
        for group in changed_groups:
            if not fixed_columns.isdisjoint(range(group.start, group.stop)):
                raise PartitaError(
                    "`fix` sets a part of a composition that `depth` or a planted effect would "
                    "change. Omit one of them."
                )

    def generate_batches(self, count: int) -> Iterator[RawData]:
        if self._depths is not None and self._depths.shape not in ((), (count,)):
            raise PartitaError(
                f"`depth` must be one integer, or one for each of the {count} samples; "
                f"got {len(self._depths)}."
            )
        sampler, fixed = self.sampler, self._fixed
        if fixed is None:
            return self._decode_batches((block, None) for block in sampler.sample_blocks(count))

        def get_exact_rows(block_index: int) -> PartialRows:
            return fixed.repeat_row(sampler.block_size)

        def get_ranged_rows(block_index: int) -> PartialRows:
            random = np.random.default_rng(rng.derive_seed(sampler.seed, "ranges", block_index))
            return fixed.sample_rows(sampler.block_size, donors, random)

        if fixed.sampled_ranges:
            pairs = self._sample_given(_RANGE_DONOR_COUNT, get_exact_rows)
            donors = np.vstack(list(starmap(self._decode_matrix, pairs)))
        pairs = self._sample_given(
            count, get_ranged_rows if fixed.sampled_ranges else get_exact_rows
        )
        return self._decode_batches(pairs)

    def complete(self, data: Data, mask: ArrayLike | None) -> RawData:
        """The label is read as one more column, which may be absent."""
        if mask is not None:
            raise PartitaError("The option `mask` applies only to images; got a model of a table.")
        target = describe_target(self._schema, self.config.input_format.file_layout)
        sampler, raw = self.sampler, self._read_incomplete_data(data, target)
        table = raw.content
        if not isinstance(table, pd.DataFrame):
            raise PartitaError("`data` must be a table, as the model's data was; got images.")
        is_selected, fills_label = self._select_completed_columns()
        with prefix_errors(raw.source):
            censored = CensoredCells(self._schema, table, is_selected)
            observed = parse_partial_rows(censored.schema, table)
        label_name = self.config.request.label
        labels = pd.concat([table, raw.sample_metadata], axis=1).get(label_name)
        classes = sampler.classes.assign_observed(
            None if labels is None else labels.to_numpy(), len(table)
        )
        lacks_label = np.zeros(len(table), bool)
        if fills_label and label_name in table.columns:
            lacks_label = table[label_name].isna().to_numpy()

        labeled = np.c_[observed, np.where(classes == ANY_CLASS, np.nan, classes)]
        rows = np.flatnonzero((np.isnan(observed) & is_selected).any(1) | lacks_label)
        draw_count = sampler.options.averaged_draw_count
        if len(rows):
            if draw_count == 1:
                (cells,) = self._draw_rows(labeled[rows], 1, sampler)
            else:
                fractional_columns = find_fractional_columns(self._codec, table)
                cells = estimate_rows(
                    sampler, self._codec, labeled[rows], fractional_columns, self._draw_few_rows
                )
            labeled[rows] = np.where(np.r_[is_selected, True], cells, labeled[rows])
        random = np.random.default_rng(rng.derive_seed(sampler.seed, "censored"))
        table = censored.fill_table(
            observed, labeled, self._sample_donors, random, draw_count or DEFAULT_DRAW_COUNT
        )
        if lacks_label.any():
            classes = labeled[:, -1]
            table[label_name] = fill_missing_labels(
                table[label_name], self.config.classes, classes, self.config.input_format.label_type
            )
        return replace(raw, content=table)

    def _select_completed_columns(self) -> tuple[np.ndarray, bool]:
        """Return the mask of the matrix's columns that are filled in, and whether the label is."""
        names, label_name = self.sampler.options.columns, self.config.request.label
        is_selected = np.full(len(self._schema.modeled_columns), names is None)
        for name in names or ():
            if name != label_name:
                is_selected[self._schema.get_column_index(name)] = True
        return is_selected, bool(self.config.classes) and (names is None or label_name in names)

    def _draw_rows(self, labeled: FloatArray, draw_count: int, sampler: Sampler) -> FloatArray:
        """Return `draw_count` completions of a matrix that ends with the classes, (N, D + 1)."""
        observed, classes = labeled[:, :-1], np.nan_to_num(labeled[:, -1], nan=ANY_CLASS)

        def get_rows(block_index: int) -> np.ndarray:
            start = block_index * sampler.block_size
            return np.arange(start, start + sampler.block_size) % len(observed)

        def get_observations(block_index: int) -> Observations:
            rows = get_rows(block_index)
            partial = PartialRows(observed[rows])
            return self._encode_observations(partial, classes[rows].astype(int), block_index)

        matrices = []
        for block in sampler.sample_blocks(draw_count * len(observed), get_observations):
            matrix = self._decode_matrix(block, PartialRows(observed[get_rows(block.block_index)]))
            matrices.append(np.c_[matrix, block.classes.numpy()][: block.requested_count])
        return np.vstack(matrices).reshape(draw_count, *labeled.shape)

    def _draw_few_rows(self, labeled: FloatArray, draw_count: int) -> FloatArray:
        """Like `_draw_rows`, without padding the rows to a whole block."""
        sampler = copy(self.sampler)
        sampler.block_size = min(sampler.block_size, draw_count * len(labeled))
        return self._draw_rows(labeled, draw_count, sampler)

    def compute_planted_truth(self) -> pd.DataFrame | None:
        return None if self._effect is None else self._effect.compute_truth()

    def _reject_contradictions(self, fixed: FixedCells) -> None:
        constraints, sampler = self._codec.constraints, self.sampler
        constraint = constraints.find_contradicted_member(fixed.row.cells)
        if constraint is None and constraints.combinations:
            classes = np.unique(sampler.classes.cycle)
            observations = self._encode_observations(fixed.repeat_row(len(classes)), classes, 0)
            evidence = Evidence(observations.classes, None, observations.token_mask)
            if (index := sampler.denoiser.prior.find_violated_rule(evidence)) is not None:
                constraint = constraints.combinations[index]
        if constraint is not None:
            label = f" and label={sampler.options.label!r}" if sampler.classes.is_requested else ""
            raise PartitaError(
                f"`fix` contradicts the constraint "
                f"`{constraints.describe_member(constraint, self._schema)}`; "
                f"got {sampler.options.fix}{label}."
            )

    def _sample_given(
        self, count: int, get_rows: Callable[[int], PartialRows]
    ) -> Iterator[tuple[Block, PartialRows]]:
        """Sample each block given its rows, which `get_rows` returns for its index."""
        sampler, block_size = self.sampler, self.sampler.block_size

        def get_observations(block_index: int) -> Observations:
            classes = sampler.classes.assign_requested(block_index * block_size, block_size)
            return self._encode_observations(get_rows(block_index), classes, block_index)

        for block in sampler.sample_blocks(count, get_observations):
            yield block, get_rows(block.block_index)

    def _decode_matrix(self, block: Block, observed: PartialRows | None) -> FloatArray:
        class_names = self.sampler.classes.get_names(block.classes)
        return self._codec.decode_matrix(block.x, observed, class_names)

    def _sample_donors(self) -> FloatArray:
        """Return a matrix of samples, with each one's class index appended."""
        blocks = self.sampler.sample_blocks(_CENSORING_DONOR_COUNT)
        return np.vstack([np.c_[self._decode_matrix(b, None), b.classes.numpy()] for b in blocks])

    def _decode_batches(
        self, pairs: Iterable[tuple[Block, PartialRows | None]]
    ) -> Iterator[RawData]:
        cells_per_block = self.sampler.block_size * len(self._schema.columns)
        block_count = min(max(_MAX_CELLS_PER_BATCH // cells_per_block, 1), _MAX_BLOCKS_PER_BATCH)
        return map(self._decode_batch, batched(pairs, block_count, strict=False))

    def _decode_batch(self, pairs: Sequence[tuple[Block, PartialRows | None]]) -> RawData:
        sampler, blocks = self.sampler, [block for block, _ in pairs]
        matrix = np.concatenate(list(starmap(self._decode_block, pairs)))
        table = self._schema.format_table(matrix, blocks[0].block_index * sampler.block_size)
        classes = torch.cat([block.classes for block in blocks])[: len(matrix)]
        input_format, sample_metadata = self.config.input_format, None
        if self._effect is not None and self._planted_class is None:
            is_case = np.concatenate(list(map(self._select_cases, blocks)))[: len(matrix)]
            groups = np.where(is_case, "case", "control")
            sample_metadata = pd.DataFrame({PLANTED_GROUP_COLUMN: groups})
            input_format = structs.replace(input_format, container="frame")
        labels = sampler.classes.get_names(classes)
        return RawData(table, input_format, labels, sample_metadata=sample_metadata)

    def _decode_block(self, block: Block, observed: PartialRows | None) -> FloatArray:
        """The whole block is processed and then truncated, so its rows do not depend on `n`."""
        sampler, count = self.sampler, block.requested_count
        random = np.random.default_rng(rng.derive_seed(sampler.seed, "rows", block.block_index))
        matrix = self._decode_matrix(block, observed)

        if self._effect is not None:
            is_case = self._select_cases(block)
            original, matrix = matrix, self._effect.apply(matrix, is_case, random)
            is_recorded = is_case & (np.arange(len(matrix)) < count)
            self._effect.record(original[is_recorded], matrix[is_recorded])

        if self._depths is not None:
            row_indices = block.block_index * sampler.block_size + np.arange(len(matrix))
            depth = self._depths.take(row_indices % self._depths.size)
            for group in self._resampled_groups:
                matrix[:, group.columns] = resample_to_depth(
                    matrix[:, group.columns], depth, random
                )

        if self._effect is not None or self._depths is not None:
            self._codec.constraints.numeric.update_targets(matrix)
        return matrix[:count]

    def _select_cases(self, block: Block) -> np.ndarray:
        """Return the mask of the rows that get the planted effect."""
        if self._planted_class is not None:
            return block.classes.numpy() == self._planted_class
        # Whole cycles of the requested classes alternate, so the effect is not tied to one class.
        indices = block.block_index * self.sampler.block_size + np.arange(len(block.x))
        return indices // len(self.sampler.classes.cycle) % 2 == 1

    def _encode_observations(
        self, observed: PartialRows, classes: np.ndarray, block_index: int
    ) -> Observations:
        generator = rng.create_generator(self.sampler.seed, "known", block_index)
        scores, mask, token_mask = self._codec.encode_partial(observed, self._donors, generator)
        avoids_missing = self.sampler.options.is_completion
        return Observations(scores, mask, torch.from_numpy(classes), token_mask, avoids_missing)

    @cached_property
    def _donors(self) -> FloatArray:
        """Complete rows from the clusters' Gaussians, from which counts get their depths."""
        if all(composition.total is not None for composition in self._schema.compositions):
            return np.empty((0, len(self._schema.modeled_columns)))
        denoiser = self.sampler.denoiser
        generator = rng.create_generator(self.sampler.seed, "donors", device=denoiser.device)
        assignment = denoiser.prior.sample(_DONOR_COUNT, None, False, generator)
        batch = denoiser.gaussians.select(assignment.cluster)
        signal = batch.sample(batch.mean.new_zeros(()), generator)
        unobserved = np.full((_DONOR_COUNT, len(self._schema.modeled_columns)), np.nan)
        x = assignment.append_tokens(denoiser.process.data(signal))
        return self._codec.decode_matrix(x, PartialRows(unobserved))
