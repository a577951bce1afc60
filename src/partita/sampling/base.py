"""What a sampler of decoded data provides, for any modality."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import pandas as pd
from msgspec.structs import replace
from numpy.typing import ArrayLike

from partita.data.formats.layout import CompletionTarget
from partita.data.raw import Data, RawData
from partita.data.reading import read_data
from partita.errors import PartitaError
from partita.sampling.sampler import Sampler


class DataSampler(ABC):
    """Decodes the blocks of `sampler`, and encodes the values that it is conditioned on."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.config = sampler.denoiser.config

    @abstractmethod
    def generate_batches(self, count: int) -> Iterator[RawData]:
        """Yield `count` new samples with their labels, a few blocks at a time."""

    @abstractmethod
    def complete(self, data: Data, mask: ArrayLike | None) -> RawData:
        """Return `data`, with its missing cells or its values under `mask` sampled."""

    def compute_planted_truth(self) -> pd.DataFrame | None:
        """Return the size of the effect in the samples so far, if one is planted."""
        return None

    def describe(self) -> str:
        sampler = self.sampler
        return f"{sampler.name}, {sampler.call_count} network calls each, seed {sampler.seed}"

    def _read_incomplete_data(self, data: Data, target: CompletionTarget | None = None) -> RawData:
        """Read `data` as the training data was read, except that the label is optional."""
        request = self.config.request
        # The label keeps its spelling.
        text_columns = (*request.categories, *filter(None, [request.label]))
        metadata = self.sampler.options.metadata
        covariates = self.config.input_format.metadata_columns
        if metadata is not None:
            covariates += tuple(filter(None, [request.label]))
            if not covariates:
                raise PartitaError(
                    f"`metadata` applies only to a model with a label or with covariates from "
                    f"metadata; got {metadata}."
                )
        settings = replace(
            request,
            label=None,
            subject=None,
            metadata=None if metadata is None else str(metadata),
            covariates=covariates,
            sheet=None,
            categories=text_columns,
        )
        return read_data(data, settings, target=target)
