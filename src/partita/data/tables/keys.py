"""Keys of a codec's features and tokens, by which two codecs of the same columns are aligned."""

from collections.abc import Hashable

from partita.data.columns.category import Category
from partita.data.tables.features import Features
from partita.data.tables.mixed_codec import AnyTableCodec, MixedTableCodec
from partita.data.tables.tokens import Tokenizer


def list_feature_keys(codec: AnyTableCodec) -> list[Hashable]:
    """Return a key for each value of an encoded sample."""
    mixed = MixedTableCodec.wrap(codec)
    keys = [] if mixed.dense is None else _list_dense_keys(mixed.dense.features)
    keys += [("bin", _get_column_key(mixed, t)) for t in mixed.tokenizers if t.bin_count]
    return keys or [None]  # a sample has at least one value


def list_token_keys(codec: AnyTableCodec) -> dict[Hashable, list[Hashable]]:
    """Return the keys of each tokenised column's tokens, by the key of that column."""
    mixed = MixedTableCodec.wrap(codec)
    columns = dict(enumerate(mixed.schema.modeled_columns))
    keys: dict[Hashable, list[Hashable]] = {}
    for tokenizer in mixed.tokenizers:
        values: list[Hashable] = list(tokenizer.values)
        if isinstance(column := columns.get(tokenizer.column_index), Category):
            values = [column.choices[int(index)] for index in tokenizer.values]
        special = [("special", name) for name in (*range(tokenizer.bin_count), "missing", "rare")]
        keys[_get_column_key(mixed, tokenizer)] = [*values, *special]
    return keys


def _get_column_key(codec: MixedTableCodec, tokenizer: Tokenizer) -> Hashable:
    names = codec.schema.modeled_names
    index = tokenizer.column_index
    return names[index] if index < len(names) else ("total", index - len(names))


def _list_dense_keys(features: Features) -> list[Hashable]:
    schema = features.schema
    keys: list[Hashable] = [("number", str(number.name)) for number in schema.numbers]
    keys += [("auxiliary", schema.format_range(c)) for c in features.auxiliary_indices]
    keys += [("richness", schema.format_range(c)) for c in features.richness_indices]
    for category, indicators in zip(schema.categories, features.category_indicators, strict=True):
        choices = category.choices[indicators.start - indicators.stop :]
        keys += [("category", str(category.name), choice) for choice in choices]
    indicator_indices = features.missing_indicator_indices
    for index in range(max(indicator_indices) + 1):
        keys.append(("missing", schema.modeled_names[indicator_indices.index(index)]))
    return keys
