"""Copying of one model's trained weights to a new model of the same network, on other data.

Classes, features and tokens are matched by name, and a cluster with the nearest one. The weights
of those that the new data lacks are not copied.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from partita.data.tables.keys import list_feature_keys, list_token_keys
from partita.data.tables.mixed_codec import AnyTableCodec
from partita.denoiser.denoiser import Denoiser
from partita.errors import PartitaError
from partita.nets.adopted import CLASS_GAIN, AdoptedNetwork
from partita.nets.base import Conditioner, Network
from partita.nets.mlp import MLP
from partita.nets.tokens import TokenEmbedding, TokenNetwork
from partita.priors.autoregressive import AutoregressivePrior

# The keys of each column's tokens, by the key of that column.
type TokenKeys = dict[Hashable, list[Hashable]]

# The index that stands for no counterpart in the source. `_select_rows` maps it to zeros.
_UNMATCHED = -1


@torch.no_grad()
def transfer_weights(source: Denoiser, target: Denoiser) -> None:
    """Initialise `target`, whose Gaussians are fitted, from `source`. Both are on the CPU."""
    if isinstance(target.network, AdoptedNetwork):
        target.network.load_unet(source.network.unet)
    else:
        _copy_common_tensors(source.network, target.network)
        _copy_common_tensors(source.head, target.head)
        _transfer_module(source, target)
        clusters = _match_clusters(source, target)
        embeddings = _get_conditioner(source.network).cluster.weight
        _get_conditioner(target.network).cluster.weight.copy_(embeddings[clusters])
        if target.config.space.modality == "table":
            _transfer_table(source, target, clusters)
    _transfer_classes(source, target)


def _match_keys(source_keys: Iterable[Hashable], target_keys: Iterable[Hashable]) -> Tensor:
    """Return the index in `source_keys` of each of `target_keys`, or `_UNMATCHED`."""
    indices = {key: index for index, key in enumerate(source_keys)}
    return torch.tensor([indices.get(key, _UNMATCHED) for key in target_keys], dtype=torch.long)


def _select_rows(tensor: Tensor, indices: Tensor, dim: int = 0) -> Tensor:
    rows = tensor.movedim(dim, 0)
    return torch.cat([rows, torch.zeros_like(rows[:1])])[indices].movedim(0, dim)


def _copy_common_tensors(source: nn.Module, target: nn.Module) -> None:
    tensors = source.state_dict()
    for name, tensor in target.state_dict().items():
        if name in tensors and tensors[name].shape == tensor.shape:
            tensor.copy_(tensors[name])


def _get_conditioner(network: Network) -> Conditioner:
    assert isinstance(network.conditioner, Conditioner)
    return network.conditioner


def _get_table_codec(denoiser: Denoiser) -> AnyTableCodec:
    assert isinstance(denoiser.config.codec, AnyTableCodec)
    return denoiser.config.codec


def _list_features(denoiser: Denoiser) -> list[Hashable]:
    is_table = denoiser.config.space.modality == "table"
    return list_feature_keys(_get_table_codec(denoiser)) if is_table else []


def _transfer_module(source: Denoiser, target: Denoiser) -> None:
    """The layers of the user's own module are unknown, so they cannot be adapted."""
    if source.custom_module is None or target.custom_module is None:
        return
    requirement = "A model of the user's own module cannot be adapted"
    if (features := _list_features(target)) != (expected := _list_features(source)):
        difference = sorted(map(str, set(features) ^ set(expected))) or "another order"
        raise PartitaError(f"{requirement} to other features; got a difference of {difference}.")
    try:
        target.custom_module.load_state_dict(source.custom_module.state_dict())
    except RuntimeError as error:
        raise PartitaError(f"{requirement}: {' '.join(str(error).split())}") from None


def _match_clusters(source: Denoiser, target: Denoiser) -> Tensor:
    """Return the source's cluster with the nearest mean, for each of the target's."""
    means = source.gaussians.mean[: source.config.cluster_count]
    target_means = target.gaussians.mean
    if target.config.space.modality == "table":
        means = _select_rows(means, _match_keys(*map(_list_features, (source, target))), 1)
    else:
        means = adaptive_avg_pool2d(means, (target_means.shape[2], target_means.shape[3]))
    indices = torch.cdist(target_means.flatten(1), means.flatten(1)).argmin(1)
    if source.config.has_null_condition and target.config.has_null_condition:
        indices[-1] = source.config.cluster_count
    return indices


def _transfer_classes(source: Denoiser, target: Denoiser) -> None:
    """A new class starts as the source's "any class", which moves into the time's bias."""
    source_classes, _, _ = _get_class_layers(source.network)
    classes, bias, gain = _get_class_layers(target.network)
    if classes is not None:
        classes.weight.zero_()
    if source_classes is None:
        return
    embeddings = source_classes.weight
    default = embeddings[-1] if source.config.has_null_condition else embeddings.mean(0)
    bias.add_(gain * default)
    if classes is not None:
        indices = _match_keys(source.config.classes, target.config.classes)
        classes.weight[: len(indices)] = _select_rows(embeddings - default, indices)


def _get_class_layers(network: Network) -> tuple[nn.Embedding | None, Tensor, float]:
    """Return the class embedding, the bias to which it is added, and its gain."""
    if isinstance(network, AdoptedNetwork):
        return network.classes, network.unet.time_embedding.linear_2.bias, CLASS_GAIN
    conditioner = _get_conditioner(network)
    return conditioner.classes, conditioner.time.get_parameter("2.bias"), 1.0


def _transfer_table(source: Denoiser, target: Denoiser, clusters: Tensor) -> None:
    if isinstance(target.network, MLP):
        features = _match_keys(_list_features(source), _list_features(target))
        feature_dims = {
            "network.stem.weight": 1,
            "network.hint.weight": 1,
            "head.0.weight": 0,
            "head.0.bias": 0,
        }
        for name, dim in feature_dims.items():
            rows = _select_rows(source.get_parameter(name), features, dim)
            target.get_parameter(name).copy_(rows)

    source_prior, prior = source.prior, target.prior
    if not (
        isinstance(source_prior, AutoregressivePrior) and isinstance(prior, AutoregressivePrior)
    ):
        return
    source_tokens, tokens = source.network.tokens, target.network.tokens
    assert isinstance(source_tokens, TokenEmbedding)
    assert isinstance(tokens, TokenEmbedding)
    source_keys, keys = (list_token_keys(_get_table_codec(d)) for d in (source, target))
    _transfer_tokens(source_tokens, tokens, source_keys, keys)
    _transfer_prior(
        source_prior.network,
        prior.network,
        _add_prior_columns(source, range(source.config.cluster_count), source_keys),
        _add_prior_columns(target, clusters[: target.config.cluster_count].tolist(), keys),
    )


def _add_prior_columns(denoiser: Denoiser, clusters: Iterable[int], keys: TokenKeys) -> TokenKeys:
    """The prior's first two columns are the class and the cluster."""
    return {("class",): [*denoiser.config.classes] or [None], ("cluster",): [*clusters], **keys}


def _transfer_tokens(
    source: TokenEmbedding, target: TokenEmbedding, source_keys: TokenKeys, keys: TokenKeys
) -> None:
    def list_pairs(keys: TokenKeys) -> list[Hashable]:
        return [(column, token) for column, tokens in keys.items() for token in tokens]

    # A token's gain depends on its count, and its product with the weights must stay the same.
    indices = _match_keys(list_pairs(source_keys), list_pairs(keys))
    vectors = _select_rows(source.own * source.gains[:, None], indices)
    gains = target.gains[:, None]
    target.own.copy_((vectors / gains).where(gains > 0, 0))
    smooth = source.smooth.unflatten(0, (len(source_keys), -1))
    target.smooth.copy_(_select_rows(smooth, _match_keys(source_keys, keys)).flatten(0, 1))


def _transfer_prior(
    source: TokenNetwork, target: TokenNetwork, source_keys: TokenKeys, keys: TokenKeys
) -> None:
    _copy_common_tensors(source.expansions, target.expansions)
    _copy_common_tensors(source.contractions, target.contractions)
    _transfer_tokens(source.inputs, target.inputs, source_keys, keys)
    _transfer_tokens(source.outputs, target.outputs, source_keys, keys)
    columns = _match_keys(source_keys, keys)
    target.scales.copy_(_select_rows(source.scales, columns, 1))
    target.shifts.copy_(_select_rows(source.shifts, columns, 1))
    source_ridges = _index_ridges(source)
    for link, ridge in _index_ridges(target).items():
        if (source_link := tuple(columns[list(link)].tolist())) in source_ridges:
            _copy_common_tensors(source_ridges[source_link], ridge)


def _index_ridges(network: TokenNetwork) -> dict[tuple[int, ...], nn.Module]:
    """Return each ridge by the indices of the two columns that it links."""
    ridges: list[Any] = list(network.ridges)
    return {(ridge.source, ridge.target): ridge for ridge in ridges}
