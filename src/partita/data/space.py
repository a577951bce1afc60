"""What a model needs to know about the tensors that a codec produces."""

import math
from typing import Literal, NamedTuple

from partita.data.vocabulary import Vocabulary

type Modality = Literal["table", "image"]

_VALUES_PER_IMAGE_BLOCK = 2**17
_MAX_IMAGE_BLOCK_SIZE = 2**11


class Space(NamedTuple):
    """The space of encoded samples.

    Attributes:
        modality: The key by which each layer selects its variant for this type of data.
        shape: That of one sample: (D,) or (C, H, W).
        bound: Every value lies within ±`bound`.
        block_size: The number of samples that share a random generator. The samples of a seed
            depend on it, so it must never change for a saved model.
        compositions: Ranges of columns that are the parts of a whole.
        closed: Whether those hold shares, mapped linearly from [0, 1].
        is_rank_encoded: Whether the values are normal scores.
        is_sparse: Whether most of the values are parts of sparse compositions.
        has_pixels: Whether the values are pixel intensities.
        vocabulary: The tokens on which the values are conditioned, if there are any.
    """

    modality: Modality
    shape: tuple[int, ...]
    bound: float
    block_size: int
    compositions: tuple[range, ...] = ()
    closed: bool = False
    is_rank_encoded: bool = False
    is_sparse: bool = False
    has_pixels: bool = False
    vocabulary: Vocabulary | None = None

    @property
    def value_count(self) -> int:
        return math.prod(self.shape)

    @property
    def dense_count(self) -> int:
        """The number of values, at the start of a sample, that are not positions within bins."""
        return self.value_count - (0 if self.vocabulary is None else self.vocabulary.score_count)


def create_image_space(shape: tuple[int, ...], bound: float, has_pixels: bool) -> Space:
    exponent = max(0, int(math.log2(_VALUES_PER_IMAGE_BLOCK / math.prod(shape))))
    block_size = min(2**exponent, _MAX_IMAGE_BLOCK_SIZE)
    return Space("image", shape, bound, block_size, has_pixels=has_pixels)
