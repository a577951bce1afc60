"""The uncertainty of a table model's parameters, which multiple imputation must reflect.

Draws that share their parameters vary too little, and Rubin's rules then give too narrow intervals.
"""

import numpy as np
import pandas as pd
import torch

from partita.clusters.full import FullGaussians
from partita.data.tables.mixed_codec import AnyTableCodec, MixedTableCodec
from partita.denoiser.denoiser import Denoiser
from partita.runtime import rng

_SAMPLE_COUNT = 4096
# A cluster with fewer observed rows borrows from the others, as its fit did.
_MIN_OBSERVED_COUNT = 10
# The marginals and the imputed training cells have errors too, so a row counts for less.
_ROW_WEIGHT = 0.5


def sample_denoiser(denoiser: Denoiser, seed: int) -> Denoiser:
    """Return a copy whose Gaussians are drawn from their approximate posterior, if it has any."""
    codec = denoiser.config.codec
    if not isinstance(codec, AnyTableCodec) or not codec.space.dense_count:
        return denoiser
    copy = denoiser.copy_to(torch.device("cpu"))
    assert isinstance(copy.gaussians, FullGaussians)
    generator = rng.create_generator(seed, "parameters")
    assignment = copy.prior.sample(_SAMPLE_COUNT, None, False, generator)
    signal = copy.gaussians.select(assignment.cluster).sample(torch.zeros(()), generator)
    x = assignment.append_tokens(copy.process.data(signal))
    is_observed = pd.DataFrame(~np.isnan(MixedTableCodec.wrap(codec).decode_matrix(x)))
    is_observed = is_observed.loc[:, is_observed.any()]
    fractions = is_observed.groupby(assignment.cluster.numpy()).mean().min(axis=1)

    sizes = copy.prior.get_cluster_weights(None)[0].clone()
    sizes[fractions.index.tolist()] *= torch.tensor(fractions.to_numpy(np.float32))
    copy.gaussians.perturb(_ROW_WEIGHT * sizes.clamp_min(_MIN_OBSERVED_COUNT), generator)
    return copy.copy_to(denoiser.device)
