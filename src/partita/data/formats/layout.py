"""A parsed table file, and the layout that is required to write samples in the same form."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
import pandas as pd
import pyarrow as pa

from partita.data.formats.number_format import NumberFormat
from partita.settings import DecimalMark, Record

# The name of the column of sample IDs, if the file does not name it.
SAMPLE_ID_COLUMN = "sample-id"

# Maps a field, such as the taxonomy, to its text for each feature.
type Annotations = dict[str, list[str]]


class Spelling(Record, frozen=True, omit_defaults=True):
    """How a column writes the cells that are not text. `booleans` are false and true."""

    number: NumberFormat = NumberFormat()
    booleans: tuple[str, str] = ("False", "True")
    missing: str = ""

    def replace_decimal_mark(self, mark: DecimalMark) -> Spelling:
        """Return a copy with `mark`. If that is a change, thousands are not separated."""
        if self.number.decimal_mark == mark:
            return self
        number = msgspec.structs.replace(self.number, decimal_mark=mark, thousands_separator="")
        return msgspec.structs.replace(self, number=number)


def spell_booleans(example: str) -> tuple[str, str]:
    """Return false and true in the letter case of `example`."""
    convert_case = str.upper if example.isupper() else str.lower
    convert_case = str.title if example.istitle() else convert_case
    return convert_case("false"), convert_case("true")


class TextStyle(Record, frozen=True, omit_defaults=True):
    """How a text or Excel file writes its cells. The defaults are those of a plain file.

    Attributes:
        suffix: The file's type, without that of its compression.
        has_bom: Whether the text needs a byte-order mark, without which Excel misreads UTF-8.
        spellings: The spelling of each column that does not have `default_spelling`.
        date_columns: The columns that a workbook stores as date cells.
    """

    suffix: str | None = None
    separator: Literal[",", ";", "\t", "|"] = ","
    decimal_mark: DecimalMark = "."
    newline: Literal["\n", "\r\n"] = "\n"
    has_bom: bool = False
    default_spelling: Spelling = Spelling()
    spellings: dict[str, Spelling] = msgspec.field(default_factory=dict)
    date_columns: list[str] = msgspec.field(default_factory=list)

    def get_spelling(self, name: object) -> Spelling:
        return self.spellings.get(str(name), self.default_spelling)


class Variable(Record, frozen=True, omit_defaults=True):
    """The metadata of a Stata or SPSS column. `value_labels` pairs each code with its label."""

    label: str | None = None
    measure: str | None = None
    value_labels: list[tuple[int | float | str, str]] = msgspec.field(default_factory=list)


class FileLayout(Record, frozen=True):
    """The structure of a table file. Models store it, so it has no value of any sample.

    Attributes:
        is_transposed: Whether each sample is a column.
        feature_heading: The heading of the column of feature names, in a transposed file.
        banner: Comment lines by which other tools identify the format.
        leading_annotations: The feature annotations to the left of the sample columns.
        trailing_annotations: Those to the right.
        is_hdf5: Whether a BIOM file is HDF5 rather than JSON.
        arrow_schema: The serialised schema of a Parquet file.
        variables: The metadata of a Stata or SPSS file, by column.
        total_column: The heading of a transposed file's column of totals, and whether it precedes
            the samples.
    """

    is_transposed: bool = msgspec.field(default=False, name="by_column")
    feature_heading: str = msgspec.field(default="", name="corner")
    banner: list[str] = msgspec.field(default_factory=list)
    leading_annotations: Annotations = msgspec.field(default_factory=dict, name="before")
    trailing_annotations: Annotations = msgspec.field(default_factory=dict, name="after")
    is_hdf5: bool = msgspec.field(default=True, name="hdf5")
    text_style: TextStyle = TextStyle()
    arrow_schema: bytes | None = None
    variables: dict[str, Variable] = msgspec.field(default_factory=dict)
    total_column: tuple[str, bool] | None = None

    def pad_annotations(self, feature_count: int) -> FileLayout:
        """Return a copy with empty annotations for appended features, up to `feature_count`."""
        leading, trailing = (
            {name: cells + [""] * (feature_count - len(cells)) for name, cells in side.items()}
            for side in (self.leading_annotations, self.trailing_annotations)
        )
        return msgspec.structs.replace(
            self, leading_annotations=leading, trailing_annotations=trailing
        )


class CompletionTarget(NamedTuple):
    """The model for which a table is read in order to be completed, so that no row is dropped.

    Attributes:
        text_style: That of the training file, which settles what a few rows leave ambiguous.
        number_names: The modelled columns whose cells are numbers.
        text_names: The other modelled columns.
    """

    text_style: TextStyle
    number_names: Collection[str]
    text_names: Collection[str]


@dataclass(frozen=True)
class SourceText:
    """A text or Excel table as it was written, in the file's own orientation.

    Attributes:
        cells: The text of each cell.
        stripped_cells: The same without padding and escapes, and null where a cell is missing.
        title: The lines above the header.
        subheader: The lines between the header and the data, such as a row of units.
        footer: The lines below the data.
    """

    cells: pa.Table
    stripped_cells: pa.Table | None = None
    has_header: bool = True
    title: str = ""
    subheader: str = ""
    footer: str = ""


@dataclass(frozen=True)
class TableFile:
    """The content of a table file.

    Attributes:
        notes: Messages for the user on how the file was interpreted.
        sample_metadata: The fields that BIOM and AnnData store outside the matrix, by sample.
    """

    table: pd.DataFrame
    layout: FileLayout = field(default_factory=FileLayout)
    notes: list[str] = field(default_factory=list)
    sample_metadata: pd.DataFrame | None = None
    source_text: SourceText | None = None
