"""The schema with which the tables of an evaluation are parsed."""

import pandas as pd
from msgspec.structs import replace

from partita.data.columns.category import Category, to_canonical_text
from partita.data.raw import UNLABELED
from partita.data.tables.mixed_codec import AnyTableCodec
from partita.data.tables.schema import Schema
from partita.data.tables.structure import infer_schema_and_subjects
from partita.evaluation.inputs import COLUMN_TYPE_SETTINGS, get_typed_columns
from partita.model import Model
from partita.settings import Settings

_SCHEMA_SETTINGS = (*COLUMN_TYPE_SETTINGS, "parts", "day_first", "decimal")


def resolve_schema(tables: list[pd.DataFrame], synthetic: object, settings: Settings) -> Schema:
    """Return a model's schema, or else infer one. The label, if scored, is its last category.

    Args:
        tables: The real tables, with their label column. Types are inferred from the first.
        synthetic: A table or a `Model`.
        settings: The settings with which `tables` were read.
    """
    label = settings.label
    unlabeled = tables[0] if label is None else tables[0].drop(columns=label)
    classes: list[object] = []
    if isinstance(synthetic, Model):
        assert isinstance(synthetic.codec, AnyTableCodec)
        model_schema = synthetic.codec.schema
        model_settings = synthetic.settings
        schema = _resolve_model_schema(model_schema, model_settings, unlabeled, settings)
        synthetic_names = {*model_schema.modeled_names, model_settings.label}
        if label in (None, model_settings.label):
            label = model_settings.label
            classes += synthetic.classes
    else:
        assert isinstance(synthetic, pd.DataFrame)
        schema, _, _ = infer_schema_and_subjects(unlabeled, settings)
        synthetic_names = set(synthetic.columns)

    if label is None or label not in synthetic_names.intersection(*tables):
        return schema
    if any(column.name == label for column in schema.columns):  # `settings` gave it a type
        return schema
    for table in tables:
        classes += table[label].dropna().unique().tolist()
    choices = sorted(set(map(to_canonical_text, classes)) - {UNLABELED})
    return replace(schema, columns=[*schema.columns, Category(label, "object", [*choices])])


def _resolve_model_schema(
    schema: Schema, model_settings: Settings, table: pd.DataFrame, settings: Settings
) -> Schema:
    """Return the model's `schema`, or infer one from `table` if `settings` change a column type."""
    modeled_names = set(schema.modeled_names)
    is_overridden = settings.label in modeled_names or any(
        getattr(settings, name) != getattr(model_settings, name) for name in _SCHEMA_SETTINGS
    )
    if not is_overridden:
        return schema
    # The model's ID columns are not scored, and `table` need not have them.
    ids = tuple(name for name in settings.ids if name not in model_settings.ids)
    settings = replace(settings, ids=ids)
    names = modeled_names | get_typed_columns(settings)
    return Schema.infer(table[[name for name in table.columns if str(name) in names]], settings)[0]
