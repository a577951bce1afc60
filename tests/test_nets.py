"""The networks, their layers, and the augmentation on which they are conditioned."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d

from conftest import make_bars
from partita.data.images.augmentation import apply_transforms, augment_images
from partita.nets.base import Condition, Signature
from partita.nets.blocks import Conv, GroupNorm
from partita.nets.mlp import MLP
from partita.nets.unet import UNet
from partita.runtime import rng
from partita.settings import MLPShape, UNetShape
from simulated_device import simulate_device


@pytest.fixture
def accelerator():
    """The real accelerator if there is one, and otherwise a simulated CUDA device."""
    if device := torch.accelerator.current_accelerator(check_available=True):
        yield device
    else:
        with simulate_device("cuda"):
            yield torch.device("cuda")


@pytest.mark.parametrize(("batch_size", "width"), [(8, 4), (12, 8), (7, 3), (4, 32)])
def test_conv_matches_conv2d_with_and_without_interleaving(batch_size, width):
    layer = Conv(3, 5)
    x = torch.randn(batch_size, 3, 6, width, generator=rng.create_generator(0))
    weight = layer.weight.reshape(5, 3, 3, 3).permute(0, 3, 1, 2)
    torch.testing.assert_close(layer(x), conv2d(x, weight, layer.bias, padding=1))


@pytest.mark.parametrize("group_count", [1, 4, 12])
def test_group_norm_in_bfloat16_matches_pytorch(accelerator, group_count):
    generator = rng.create_generator(0)
    # The statistics differ between samples and channels, and `eps` is large enough to matter.
    mean = torch.randn(3, 12, 1, 1, generator=generator)
    std = 0.5 + torch.rand(3, 12, 1, 1, generator=generator)
    x = mean + std * torch.randn(3, 12, 5, 7, generator=generator)
    x = x.to(torch.bfloat16, memory_format=torch.channels_last)
    reference = nn.GroupNorm(group_count, 12, eps=0.2)
    for parameter in reference.parameters():
        nn.init.normal_(parameter, generator=generator)
    expected = reference(x.float())

    layer = GroupNorm(group_count, 12, eps=0.2)
    layer.load_state_dict(reference.state_dict())
    with patch.object(nn.GroupNorm, "forward", side_effect=AssertionError("PyTorch's kernel ran")):
        actual = layer.to(accelerator)(x.to(accelerator))
    assert actual.dtype == torch.bfloat16
    assert actual.is_contiguous(memory_format=torch.channels_last)

    # `scale`, `shift` and the result `scale · x + shift` are each rounded once to bfloat16.
    variance, mean = torch.var_mean(x.float().reshape(3, group_count, -1), 2, correction=0)
    variance, mean = (value.repeat_interleave(12 // group_count, 1) for value in (variance, mean))
    scale = reference.weight * (variance + reference.eps).rsqrt()
    shift = (reference.bias - scale * mean)[..., None, None]
    magnitude = (expected - shift).abs() + shift.abs() + expected.abs()
    tolerance = torch.finfo(torch.bfloat16).eps / 2 * magnitude
    assert ((actual.cpu().float() - expected).abs() <= tolerance).all()


@pytest.mark.parametrize("family", ["mlp", "lean", "adm", "ddpm++", "ncsn++"])
def test_network_uses_every_parameter_and_keeps_samples_independent(family):
    shape = (5,) if family == "mlp" else (2, 17, 11)
    signature = Signature(shape, cluster_count=3, class_count=2, is_augmented=True)
    with rng.fork_global_rng(0):
        if family == "mlp":
            network = MLP(MLPShape(16), signature)
        else:
            network = UNet(UNetShape((64, 128), attention=(1,), family=family), signature)
        head = network.create_head()
        for parameter in (*network.parameters(), *head.parameters()):
            parameter.data.add_(0.02 * torch.randn_like(parameter))
        x = torch.randn(4, *shape)
        augmentation = torch.randn(4, 9)

    def run_network(rows):
        condition = Condition(torch.arange(4)[rows] % 2, augmentation[rows])
        trunk = network.encode(x[rows], torch.linspace(0, 1, 4)[rows], condition)
        return head(network.decode(trunk, torch.arange(4)[rows] % 3, x[rows]))

    output = run_network(slice(None))
    assert output.shape == x.shape
    torch.testing.assert_close(run_network(slice(2, 3)), output[2:3], atol=1e-4, rtol=1e-4)
    output.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


@pytest.mark.parametrize(
    ("nonzero_parameters", "expected_transform"),
    [
        ({}, lambda x: x),
        ({0: 1}, lambda x: x.flip(3)),
        ({1: 1}, lambda x: x.flip(2)),
        ({3: -1, 4: 1}, lambda x: x.rot90(1, (2, 3))),
        ({7: 1}, lambda x: torch.cat([x[..., :1], x[..., :-1]], 3)),
    ],
)
def test_augmentation_parameters_determine_transform(nonzero_parameters, expected_transform):
    x = torch.randn(1, 2, 8, 8, generator=rng.create_generator(0))
    parameters = torch.zeros(1, 9)
    for index, value in nonzero_parameters.items():
        parameters[0, index] = value
    torch.testing.assert_close(
        apply_transforms(x, parameters), expected_transform(x), atol=1e-4, rtol=0
    )


def test_augmentation_has_requested_probability_and_preserves_bounds():
    x = torch.from_numpy(make_bars(4000)[0] > 100).permute(0, 3, 1, 2) * 2.0 - 1
    augmented, parameters = augment_images(x, 0.12, 1.0, rng.create_generator(0))
    expected = torch.tensor([0.5, 0.06, *[0.12] * 7])
    torch.testing.assert_close((parameters != 0).float().mean(0), expected, atol=0.025, rtol=0)
    assert augmented.abs().max() == 1
