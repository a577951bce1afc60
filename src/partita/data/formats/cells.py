"""The syntax of a text cell: missing markers, IDs, and the escaping of formulas."""

import re
from collections.abc import Iterable

from partita.data.formats.number_format import NUMBER

# The markers of a missing cell in a numeric column.
MISSING_MARKERS = ("", "NA", "N/A", "n/a", "na", "NaN", "nan", "NULL", "null", "None", "#N/A", ".")

ID_HEADING = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*|#?(sample|subject|patient|participant|specimen)[\W_]?(id)?"
    r"|(sample|subject|patient|participant|specimen|record|case|account|card|(tele)?phone)"
    r"[\W_]?(no|nr|num|number|code)"
    r"|mrn|seqn|ssn|iban|barcode|accession|e?-?mail|(tele)?phone"
    r"|(first|last|full|given|family|sur|user|sample|subject|patient|customer|client|employee)?"
    r"[\W_]?name|)"
    r"|.*[a-z]I[dD]"
)
FEATURE_HEADING = re.compile(
    r"#?\s*(otu|asv|feature|clade|taxo?[an]|gene|pathway|mutation)[\w .]*|species|genus",
    re.IGNORECASE,
)
# An OTU or ASV number, a lineage, a DNA sequence or a mutation in its context.
FEATURE_NAME = re.compile(
    r"\w*(otu|asv)[-_ ]?\d+|.*\b[kdpgs]__.*|[ACGT]{40,}|.\[.>.\].", re.IGNORECASE
)

FORMULA_PREFIX = re.compile(r"[=+\-@\t\r]")


def contains_number(cells: Iterable[str]) -> bool:
    return any(map(NUMBER.fullmatch, cells))


def escape_cell(value: object) -> str:
    """Convert to text, prefixed with an apostrophe if a spreadsheet would evaluate it."""
    text = str(value)
    return f"'{text}" if FORMULA_PREFIX.match(text) and not NUMBER.fullmatch(text) else text


def unescape_cell(text: str) -> str:
    """Strip whitespace, and the apostrophe that `escape_cell` adds."""
    text = text.strip()
    return text[1:] if text.startswith("'") and FORMULA_PREFIX.match(text, 1) else text


def generate_ids(start_index: int, count: int) -> list[str]:
    """Return the text IDs of `count` synthetic rows, of which the first is row `start_index`."""
    return [f"synthetic-{index + 1}" for index in range(start_index, start_index + count)]
