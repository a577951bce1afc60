"""TIFF files with any number of bands and any real dtype, with band names and no-data values."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape, unescape

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from partita.data.formats.image_header import (
    TRANSPOSING_ORIENTATIONS,
    ImageHeader,
    apply_orientation,
)
from partita.errors import PartitaError

_GDAL_METADATA_TAG = 42112
_GDAL_NODATA_TAG = 42113
_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
_MAX_DECODED_BYTES = 2**35
# tifffile's codes for channels, wavelengths, samples of a pixel, unnamed pages and unnamed axes.
_BAND_AXES = "CESIQ"
_ALPHA_SAMPLES = ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
_PICTURE_DTYPES = ("uint8", "uint16")
# Tools write the lowest float32, their usual no-data value, with as few as 6 digits.
_FLOAT32_NODATA_LIMIT = -3.4028e38


def read_tiff_header(path: Path) -> ImageHeader | None:
    """Return `None` for a picture whose colours Pillow must compute, such as a CMYK one."""
    with tifffile.TiffFile(path) as file:
        series = _select_series(file)
        page = series.keyframe
        height, width, channel_count = _arrange_axes(np.broadcast_to(0, series.shape), series).shape
        if channel_count == page.samplesperpixel and _requires_rendering(file, page):
            return None
        if page.tags.valueof("Orientation") in TRANSPOSING_ORIENTATIONS:
            width, height = height, width

        has_alpha = page.extrasamples in _ALPHA_SAMPLES and channel_count == page.samplesperpixel
        color_count = 3 if page.photometric == PHOTOMETRIC.RGB else 1
        dtype = series.dtype.name
        nodata = page.tags.valueof(_GDAL_NODATA_TAG)
        tags = [page.tags[code] for code in _GEOTIFF_TAGS if code in page.tags]
        return ImageHeader(
            (width, height),
            channel_count,
            dtype,
            has_alpha,
            is_picture=dtype in _PICTURE_DTYPES and channel_count == color_count + has_alpha,
            is_tiff=True,
            band_names=_read_band_names(file, series, channel_count),
            nodata=float(nodata.replace(",", ".")) if nodata else None,
            georeferencing=tuple((tag.code, tag.dtype, tag.count, tag.value) for tag in tags),
        )


def read_tiff(path: Path, header: ImageHeader) -> np.ndarray:
    """Return the pixels, (H, W, C), as a masked array if the file marks any as no-data."""
    with tifffile.TiffFile(path) as file:
        series = _select_series(file)
        page = series.keyframe
        _validate_complete(file, series)
        values = _arrange_axes(series.asarray(maxworkers=1), series)
        is_nodata = np.zeros(values.shape, bool)
        if header.nodata is not None:
            is_extreme = header.nodata < _FLOAT32_NODATA_LIMIT
            is_nodata |= values <= _FLOAT32_NODATA_LIMIT if is_extreme else values == header.nodata
        for other in file.series:
            if other.keyframe.is_mask and other.shape == values.shape[:2]:
                is_nodata |= other.asarray()[..., None] == 0
        if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
            bands = values[..., : header.color_count]
            np.subtract(2**page.bitspersample - 1, bands, out=bands)
        image = np.ma.MaskedArray(values, is_nodata) if is_nodata.any() else values
        return apply_orientation(image, page.tags.valueof("Orientation", 1))


def write_tiff(image: np.ndarray, header: ImageHeader, path: Path) -> None:
    """Write `image`, (H, W, C), with the metadata of `header`. A masked array keeps its mask."""
    tags = list(header.georeferencing)
    if header.band_names:
        tags.append((_GDAL_METADATA_TAG, "s", 0, _format_band_names(header.band_names)))
    nodata = header.nodata
    if nodata is not None:
        tags.append((_GDAL_NODATA_TAG, "s", 0, f"{nodata:.17g}"))
    elif image.dtype.kind == "f":
        nodata = math.nan
    values = np.asarray(image) if nodata is None else np.ma.filled(image, nodata)
    values = values.astype(np.uint8) if values.dtype == bool else values
    with tifffile.TiffWriter(path) as file:
        file.write(
            values if image.shape[2] > 1 else values[..., 0],
            photometric="rgb" if header.is_picture and header.has_color else "minisblack",
            planarconfig="contig" if image.shape[2] > 1 else None,
            extrasamples=["unassalpha"] if header.is_picture and header.has_alpha else None,
            metadata=None,
            extratags=tags,
        )
        if nodata is None and np.ma.is_masked(image):
            is_valid = ~np.ma.getmaskarray(image).any(2)
            file.write(is_valid, photometric="mask", subfiletype=4, metadata=None)


def _select_series(file: tifffile.TiffFile) -> Any:
    """Return the one image of `file`, beside which it may have overviews, thumbnails and masks."""
    images = [series for series in file.series if not series.keyframe.is_mask]
    images = [series for series in images if not series.keyframe.is_reduced] or images[:1]
    if len(images) != 1:
        raise PartitaError(
            f"A TIFF file must hold 1 image; got {len(images)}. Save each image as a file."
        )
    (series,) = images
    if series.dtype.kind not in "biuf" or not 0 < series.nbytes <= _MAX_DECODED_BYTES:
        raise PartitaError(
            f"A TIFF file must hold up to {_MAX_DECODED_BYTES >> 30} GiB of real numbers; "
            f"got dtype {series.dtype} and shape {series.shape}."
        )
    return series


def _arrange_axes(values: np.ndarray, series: Any) -> np.ndarray:
    """Return `values`, which have the shape of `series`, as (H, W, C)."""
    axes, shape = series.axes, series.shape
    # tifffile stores an (H, W, C) array without metadata as H pages of W × C.
    if axes == "QYX" and shape[2] < shape[0] and shape[2] != shape[1]:
        return values
    lengths = [(axis, length) for axis, length in zip(axes, shape, strict=True) if length > 1]
    other_axes = [axis for axis, _ in lengths if axis not in "YX"]
    if len(other_axes) > 1 or not set(other_axes) <= set(_BAND_AXES) or "Y" not in axes:
        stack = ", ".join(f"{tifffile.TIFF.AXES_NAMES[axis]} {length}" for axis, length in lengths)
        raise PartitaError(
            f"A TIFF file must have a height, a width and at most one axis of bands; got a stack "
            f"with {stack}. Save each plane as a file."
        )
    planes = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1))
    return planes.reshape(*planes.shape[:2], -1)


def _requires_rendering(file: tifffile.TiffFile, page: Any) -> bool:
    if page.photometric == PHOTOMETRIC.PALETTE:  # in these, a palette only displays the values
        return not (file.is_geotiff or file.is_imagej or _GDAL_NODATA_TAG in page.tags)
    if page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE):
        return page.bitspersample < 8 and page.samplesperpixel == 1
    if page.photometric == PHOTOMETRIC.RGB:
        is_photograph = page.dtype == np.uint8 and page.extrasamples in ((), *_ALPHA_SAMPLES)
        return is_photograph and page.iccprofile is not None
    return True


def _validate_complete(file: tifffile.TiffFile, series: Any) -> None:
    """tifffile would drop the pages after a cut, and fill truncated strips with zeros."""
    null_offset = bytes(file.tiff.offsetsize)  # with which the last page must end
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if file.filehandle.read(len(null_offset)) != null_offset:
        raise ValueError("the file is truncated")
    for page in series:
        ends = [math.inf] if page is None else np.add(page.dataoffsets, page.databytecounts)
        if max(ends) > file.filehandle.size:
            raise ValueError("the file is truncated")


def _read_band_names(file: tifffile.TiffFile, series: Any, channel_count: int) -> tuple[str, ...]:
    names: Any = ()
    if metadata := series.keyframe.tags.valueof(_GDAL_METADATA_TAG):
        items = ElementTree.fromstring(metadata).iterfind("Item[@role='description']")
        texts = {item.get("sample"): unescape(item.text or "") for item in items}
        names = [texts.get(str(index), "") for index in range(channel_count)]
    elif file.is_ome:
        names = series.coords.get("C", ())
    elif file.imagej_metadata:
        names = file.imagej_metadata.get("Labels", ())
    names = tuple(name for name in np.ravel(names).tolist() if isinstance(name, str))
    return names if len(names) == channel_count and any(names) else ()


def _format_band_names(names: tuple[str, ...]) -> bytes:
    """GDAL escapes each text once before it serialises the XML."""
    root = ElementTree.Element("GDALMetadata")
    for index, name in enumerate(names):
        attributes = {"name": "DESCRIPTION", "sample": str(index), "role": "description"}
        ElementTree.SubElement(root, "Item", attributes).text = escape(name)
    return ElementTree.tostring(root)
