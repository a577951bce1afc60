"""Selection of one taxonomic rank from a table that lists several."""

import numpy as np
import pandas as pd

from partita.errors import PartitaError

# The letter that marks each rank in a lineage such as `k__Bacteria|p__Firmicutes`.
_RANK_PREFIXES = {
    "kingdom": "k",
    "phylum": "p",
    "class": "c",
    "order": "o",
    "family": "f",
    "genus": "g",
    "species": "s",
    "strain": "t",
}


def select_rank(lineages: pd.Series, rank: str | None) -> tuple[np.ndarray, list[str]]:
    """Return the indices of the `lineages` of one rank, and notes for the user.

    MetaPhlAn lists every clade and its ancestors, so each read is counted once at every rank.

    Args:
        lineages: The feature names. All are selected if none is the parent of another.
        rank: By default the lowest one present, other than the strain.
    """
    parents = lineages.str.rpartition("|")[0]
    # A domain counts as a kingdom.
    prefixes = lineages.str.extract(r"(?:^|\|)([a-z])__[^|]*$")[0].replace("d", "k")
    # HUMAnN's strata, such as `PWY-1|g__Blautia`, have a parent that is no clade.
    if prefixes[lineages.isin(parents)].isna().all():
        if rank is not None and not (prefixes == _RANK_PREFIXES.get(rank)).any():
            raise PartitaError(
                f"`rank` applies only to a table that lists several ranks; got rank={rank!r} for "
                f"a table with one."
            )
        return np.arange(len(lineages)), []

    present_ranks = [name for name, prefix in _RANK_PREFIXES.items() if (prefixes == prefix).any()]
    rank = rank or [name for name in present_ranks if name != "strain"][-1]
    if rank not in present_ranks:
        raise PartitaError(f"`rank` must be one of the table's, {present_ranks}; got {rank!r}.")
    # Rows with no rank, such as UNCLASSIFIED, are part of every rank's total.
    indices = np.flatnonzero((prefixes == _RANK_PREFIXES[rank]) | prefixes.isna())
    note = f"kept the {len(indices)} rows of rank {rank} (--set rank=NAME selects another)"
    return indices, [note]
