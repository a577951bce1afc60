"""A directory of image files, or a single one: finding them, and their common format."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from partita.data.formats.bitmaps import decode_bitmap, describe_bitmap
from partita.data.formats.class_directories import decode_label
from partita.data.formats.image_files import (
    IMAGE_SUFFIXES,
    convert_picture,
    read_header,
    read_pixels,
)
from partita.data.formats.image_header import ImageHeader, validate_band_order
from partita.errors import PartitaError
from partita.runtime.threads import map_in_threads

_HIDDEN_PREFIXES = (".", "__MACOSX")
# A run's directory has one of these before it has any figure.
_MODEL_FILES = ("model.safetensors", "checkpoint.safetensors")
# An image with less than this fraction of the median area is an icon or a thumbnail.
_MIN_RELATIVE_AREA = 1 / 4
# Files of other sizes add colour or alpha only if more than this fraction of all files have it.
_MAX_OUTLIER_FRACTION = 0.1


def is_image_path(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES


class ImageDirectory:
    """The images below `path`, or the file `path`. The constructor reads only their headers.

    Attributes:
        names: Each file's relative path.
        labels: The class that each file's first subdirectory names, or `None` if it is in none.
        common_header: The typical size, and the channels and dtype that `read_image` returns.
        notes: Messages for the user.
    """

    def __init__(self, path: Path) -> None:
        self.notes: list[str] = []
        file_paths = sorted(self._list_files(path, ())) if path.is_dir() else [path]
        self.paths = [path for path in file_paths if path.suffix.lower() in IMAGE_SUFFIXES]
        if not self.paths:
            raise PartitaError(
                f"{path} contains no images; expected files with one of "
                f"{', '.join(IMAGE_SUFFIXES)}."
            )
        if skipped_count := len(file_paths) - len(self.paths):
            self.notes.append(f"skipped {skipped_count} files that are not images")

        root = path if path.is_dir() else path.parent
        self.names = [path.relative_to(root) for path in self.paths]
        self.labels = [
            decode_label(name.parts[0]) if len(name.parts) > 1 else None for name in self.names
        ]
        self.headers = map_in_threads(lambda index: read_header(self.paths[index]), len(self))
        self.common_header = self._select_common_header()

    def __len__(self) -> int:
        return len(self.paths)

    def read_image(self, index: int) -> np.ndarray:
        """Return an image at its own size, (H, W, C). No-data values may be masked."""
        header = self.headers[index]
        return convert_picture(read_pixels(self.paths[index], header), header, self.common_header)

    def _list_files(self, directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
        """Follow symbolic links, except those that lead back to one of `ancestors`."""
        ancestors = (*ancestors, directory.resolve())
        for path in directory.iterdir():
            if path.name.startswith(_HIDDEN_PREFIXES):
                continue
            if path.is_file():
                yield path
            elif path.is_symlink() and not path.exists():
                raise PartitaError(
                    f"{path} links to {path.readlink()}, which does not exist. Repair or remove it."
                )
            elif any((path / name).is_file() for name in _MODEL_FILES):
                self.notes.append(f"skipped {path}, which holds a model")
            elif path.is_dir():
                target = path.resolve()
                if not any(ancestor.is_relative_to(target) for ancestor in ancestors):
                    yield from self._list_files(path, ancestors)

    def _select_common_header(self) -> ImageHeader:
        headers = self.headers
        size = _select_typical_size([header.size for header in headers])
        band_names = self._select_band_names()
        is_tiff = all(header.is_tiff for header in headers)
        if not all(header.is_picture for header in headers):
            self._validate_same_bands()
            channel_count, dtype = headers[0].channel_count, headers[0].dtype
            return ImageHeader(size, channel_count, dtype, is_tiff=is_tiff, band_names=band_names)

        def is_common(feature: str) -> bool:
            sizes = [header.size for header in headers if getattr(header, f"has_{feature}")]
            if size in sizes or len(sizes) > max(1, _MAX_OUTLIER_FRACTION * len(headers)):
                return True
            if sizes:
                self.notes.append(f"removed the {feature} of {len(sizes)} images of other sizes")
            return False

        has_alpha = is_common("alpha")
        channel_count = (3 if is_common("color") else 1) + has_alpha
        dtype = "uint16" if any(header.dtype == "uint16" for header in headers) else "uint8"
        band_names = band_names if len(band_names) == channel_count else ()
        return ImageHeader(size, channel_count, dtype, has_alpha, True, is_tiff, band_names)

    def _validate_same_bands(self) -> None:
        formats = [f"{header.channel_count} bands of {header.dtype}" for header in self.headers]
        expected = Counter(formats).most_common(1)[0][0]
        for path, actual in zip(self.paths, formats, strict=True):
            if actual != expected:
                raise PartitaError(
                    f"{path} has {actual}; expected {expected}, as in "
                    f"{self.paths[formats.index(expected)]}. Convert or remove it."
                )

    def _select_band_names(self) -> tuple[str, ...]:
        """Names that differ between files describe the files, and are dropped."""
        pairs = zip(self.headers, self.paths, strict=True)
        paths = {header.band_names: path for header, path in pairs if header.band_names}
        validate_band_order(paths)
        return next(iter(paths)) if len(paths) == 1 else ()


class ImageList(ImageDirectory):
    """PIL images, which are read as a directory of their files would be."""

    def __init__(self, images: Sequence[Image.Image]) -> None:
        self.notes = []
        self.paths = [Path(f"data[{index}]") for index in range(len(images))]
        # A copy has no file, so it is described by its pixels in memory.
        self._images = [image.copy() for image in images]
        self.headers = list(map(describe_bitmap, self._images))
        self.common_header = self._select_common_header()

    def read_image(self, index: int) -> np.ndarray:
        image, header = self._images[index], self.headers[index]
        pixels = decode_bitmap(image, header, self.paths[index])
        if image.mode == "I" and (pixels.min(), pixels.max()) != image.getextrema():
            raise PartitaError(
                f"{self.paths[index]} must have values in [0, 65535]; got {image.getextrema()}. "
                f"Pass the images as an array."
            )
        return convert_picture(pixels, header, self.common_header)


def _select_typical_size(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    """Return the most frequent size that is not an icon's; among ties, the nearest the median."""
    min_area = _MIN_RELATIVE_AREA * np.median(np.prod(sizes, 1))
    counts = Counter(size for size in sizes if size[0] * size[1] >= min_area)
    median = np.median(np.log(list(counts.elements())), 0)
    return min(counts, key=lambda size: (-counts[size], np.abs(np.log(size) - median).sum()))
