"""Named groupings of the values of an image (GDD, Table 6)."""

import torch
from torch import Generator, Tensor

from partita.errors import PartitaError
from partita.runtime import rng

RANDOM_GROUPINGS = ("irregular", "random")
GROUPINGS = ("element", "channel", "pixel", "patch", *RANDOM_GROUPINGS)

# The number of pixels whose distances to all sites are in memory at once.
_DISTANCE_CHUNK_SIZE = 4096


def build_named_grouping(name: str, shape: tuple[int, ...], patch_size: int, seed: int) -> Tensor:
    """Build a group ID for each value of a sample, in `shape`.

    Args:
        name: What forms a group.
            `element`: one value, which gives Beta Diffusion.
            `channel`: one colour plane.
            `pixel`: the channels of one pixel.
            `patch`: a square of pixels, with all their channels.
            `irregular`: the Voronoi cell of a random pixel; there are as many as patches.
            `random`: randomly assigned values; there are as many groups as patches.
        shape: The shape of a sample: (C, H, W), or (W,) for a table row.
        patch_size: The side of a patch, in pixels.
        seed: The seed of the random groupings.
    """
    channel_count, height, width = (1, 1, *shape)[-3:]
    value_indices = torch.arange(channel_count * height * width).reshape(shape)
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    patch_ids = rows // patch_size * width + columns // patch_size
    patch_count = len(patch_ids.unique())
    generator = rng.create_generator(seed, "grouping")
    match name:
        case "element":
            return value_indices
        case "channel":
            return value_indices // (height * width)
        case "pixel":
            return value_indices % (height * width)
        case "patch":
            return patch_ids.expand(channel_count, -1, -1).reshape(shape)
        case "irregular":
            coordinates = torch.stack([rows, columns], -1).flatten(0, 1).float()
            cells = _assign_voronoi_cells(coordinates, patch_count, generator)
            return cells.repeat(channel_count).reshape(shape)
        case "random":
            permutation = torch.randperm(value_indices.numel(), generator=generator)
            return permutation.reshape(shape) % patch_count
    raise PartitaError(f"`groups` must be a file or one of {', '.join(GROUPINGS)}; got {name!r}.")


def _assign_voronoi_cells(coordinates: Tensor, cell_count: int, generator: Generator) -> Tensor:
    """Choose random sites among `coordinates`, (N, 2), and return each point's nearest, (N,)."""
    sites = coordinates[torch.randperm(len(coordinates), generator=generator)[:cell_count]]
    chunks = coordinates.split(_DISTANCE_CHUNK_SIZE)
    return torch.cat([torch.cdist(chunk, sites).argmin(1) for chunk in chunks])
