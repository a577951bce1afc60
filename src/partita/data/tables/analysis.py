"""From a table's structure to its codec: the restricted ranges, the tokens and the marginals."""

from msgspec.structs import replace
from torch import Tensor

from partita.data.columns.base import FloatArray
from partita.data.tables import restriction
from partita.data.tables.class_profiles import ClassProfile, fit_profiles, has_distinct_classes
from partita.data.tables.codec import TableCodec
from partita.data.tables.constraints.collection import Constraints
from partita.data.tables.mixed_codec import AnyTableCodec, MixedTableCodec
from partita.data.tables.schema import Schema
from partita.data.tables.structure import TableStructure
from partita.data.tables.token_links import detect_links
from partita.data.tables.token_selection import TokenSelection, TokenTrial
from partita.data.tables.tokens import Tokenizer
from partita.data.tables.totals import append_sums


class TableAnalysis(TableStructure):
    """Fits a codec to the structure of a table."""

    def fit_codec(self, trial: TokenTrial | None) -> tuple[AnyTableCodec, Tensor]:
        """Return the codec and the compact rows. `trial` decides on optional tokens."""
        settings, policy = self._settings, self._policy
        schema = restriction.restrict_ranges(self.schema, self.matrix, policy)
        numeric = restriction.restrict_numeric_constraints(
            self.constraints.numeric, self.schema, schema, self.matrix, policy
        )
        constraints = replace(self.constraints, numeric=numeric)
        schema = numeric.remove_digit_limits(schema)
        transformed_schema, transformed = self._transform_table(schema, constraints)
        tokenizers, profiles = self._fit_tokens(transformed_schema, constraints, transformed, trial)
        if not tokenizers and not constraints.members and not profiles:
            return TableCodec.fit(schema, self.matrix, settings, policy)

        dense, compact = None, None
        if indices := MixedTableCodec.list_dense_columns(schema, tokenizers):
            dense_schema = transformed_schema.select_columns(indices)
            dense, compact = TableCodec.fit(dense_schema, transformed[:, indices], settings, policy)
        links = tuple(detect_links(tokenizers, transformed))
        codec = MixedTableCodec(schema, constraints, tokenizers, dense, links, profiles)
        return codec, codec.append_tokens(compact, transformed, settings.seed)

    def reuse_codec(self, codec: AnyTableCodec) -> tuple[AnyTableCodec, Tensor]:
        """Like `fit_codec`, with the `codec` of a resumed run."""
        matrix = codec.schema.parse_table(self._table)
        restriction.mask_sparse_columns(matrix, self._policy)
        return codec.encode_rows(matrix, self._settings.seed, self._policy)

    def _transform_table(
        self, schema: Schema, constraints: Constraints
    ) -> tuple[Schema, FloatArray]:
        """Return the transformed schema, and its matrix followed by the totals' sums."""
        numeric = constraints.numeric
        transformed = numeric.forward(self.matrix)
        with_sums = append_sums(constraints.totals, schema, transformed)
        if numeric.transformed_columns:
            schema = numeric.transform_schema(schema, transformed)
            schema = restriction.restrict_ranges(schema, transformed, self._policy)
        return schema, with_sums

    def _fit_tokens(
        self,
        schema: Schema,
        constraints: Constraints,
        transformed: FloatArray,
        trial: TokenTrial | None,
    ) -> tuple[list[Tokenizer], tuple[ClassProfile, ...]]:
        """Fit the tokenizers, and any classes' profiles, to the result of `_transform_table`."""
        policy = self._policy
        column_count = len(schema.modeled_columns)
        decimals = {index: schema.numbers[index].decimals for index in schema.standalone_indices}
        classes = self._labeled_matrix[:, -1]
        has_profiles = constraints.label is not None and has_distinct_classes(
            transformed[:, list(decimals)], classes
        )
        tokenizers = []
        if self._settings.allows_tokens:
            cells = transformed[:, :column_count]
            selection = TokenSelection(schema, constraints, cells, policy, has_profiles)
            tokenizers = selection.select_tokenizers(self._settings, trial)
        # A total's token comes first, so that the parts are sampled given it.
        for index, total in enumerate(constraints.totals, column_count):
            decimals[index] = total.count_decimals(schema)
            sums = transformed[:, index]
            tokenizers.insert(0, Tokenizer.fit(index, sums, decimals[index], (), policy))
        if not has_profiles:
            return tokenizers, ()
        return tokenizers, fit_profiles(transformed, classes, decimals, tokenizers, policy)
