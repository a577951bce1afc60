"""Training data: compact samples, their classes, and the codec that encodes a batch of them."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from partita.data.classes import ClassName, factorize_labels
from partita.data.codec import FitContext, SavedCodec, create_codec_builder
from partita.data.inspection import describe_data
from partita.data.privacy import MIN_SUBJECT_COUNT, PrivacyPolicy
from partita.data.raw import InputFormat, RawData
from partita.data.tables.mixed_codec import AnyTableCodec
from partita.data.tables.value_labels import restrict_value_labels
from partita.settings import Settings


@dataclass(frozen=True)
class Dataset:
    """Data that is ready for training.

    Attributes:
        compact: The samples in the form that `codec.encode` takes, (N, ...).
        labels: Each sample's index in `classes`, (N,). All are 0 for unlabelled data.
        classes: The sorted class names. Unlabelled data has none.
        notes: The description of the data, as lines of text.
        subjects: Each sample's subject index, (N,). Minimum counts are counts of subjects.
        duplicates: An index that is equal for exact or near duplicates, (N,).
        incomplete_matrix: The schema's matrix, (N, D), of a table that has missing cells.
    """

    compact: Tensor
    codec: SavedCodec
    input_format: InputFormat
    labels: Tensor
    classes: list[ClassName]
    notes: list[str]
    subjects: Tensor
    duplicates: Tensor
    incomplete_matrix: np.ndarray | None = None

    @classmethod
    def from_raw(
        cls, raw: RawData, settings: Settings, context: FitContext | None = None
    ) -> Dataset:
        """Fit a codec to `raw`."""
        builder = create_codec_builder(raw, settings)
        labels, classes = factorize_labels(raw)
        codec, compact = builder.fit_codec(context or FitContext())
        input_format = raw.input_format
        if isinstance(codec, AnyTableCodec):
            sizes = PrivacyPolicy(builder.subjects).count_subjects(labels)
            class_names = compress(classes, sizes >= MIN_SUBJECT_COUNT)
            input_format = restrict_value_labels(input_format, codec.schema, class_names)
        return cls(
            compact,
            codec,
            input_format,
            torch.from_numpy(labels),
            classes,
            describe_data(raw, [*codec.describe(), *builder.notes]),
            torch.tensor(builder.subjects),
            torch.tensor(builder.duplicates),
            builder.incomplete_matrix,
        )

    @property
    def subject_count(self) -> int:
        return len(self.subjects.unique())

    def __len__(self) -> int:
        return len(self.compact)
