"""The value labels of a Stata or SPSS file that a model may store."""

from collections.abc import Iterable

from msgspec.structs import replace

from partita.data.columns.category import to_canonical_text
from partita.data.raw import InputFormat
from partita.data.tables.schema import Schema

# A numeric column has a few labels, such as "refused". With more they may be names.
_MAX_NUMBER_LABEL_COUNT = 12


def restrict_value_labels(
    input_format: InputFormat, schema: Schema, class_names: Iterable[object]
) -> InputFormat:
    """Keep the labels of the categories that `schema` stores, and of a numeric column's codes.

    Stata's `encode` turns a column of names into value labels, so labels are cells like any other.
    `class_names` are the classes whose names may be stored.
    """
    if label_type := input_format.label_type:
        texts = set(map(to_canonical_text, class_names))
        stored = [choice for choice in label_type.choices if to_canonical_text(choice) in texts]
        input_format = replace(input_format, label_type=replace(label_type, choices=stored))
    layout = input_format.file_layout
    categories = [*schema.categories, *filter(None, [input_format.label_type])]
    choices = {str(category.name): category.choices for category in categories}
    number_names = {str(number.name) for number in schema.numbers}
    variables = {}
    for name, variable in layout.variables.items():
        pairs = variable.value_labels
        if name not in number_names or len(pairs) > _MAX_NUMBER_LABEL_COUNT:
            stored = choices.get(name, [])
            pairs = [(code, label) for code, label in pairs if label in stored or code in stored]
        variables[name] = replace(variable, value_labels=pairs)
    return replace(input_format, file_layout=replace(layout, variables=variables))
