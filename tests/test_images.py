"""Guidance, emphasis, backgrounds and inpainting."""

import numpy as np
import pytest
import torch

from conftest import make_bars, make_squares, quick_fit
from partita import PartitaError
from partita.denoiser.backgrounds import Backgrounds, measure_saturation


@pytest.mark.parametrize("clusters", [1, "labels"])
def test_guidance_shifts_samples_from_other_class(clusters):
    labels = np.arange(400) % 2
    images = (np.random.default_rng(0).normal(size=400) + labels)[:, None, None] * np.ones((5, 5))
    images = images.astype(np.float32)
    options = {"updates": 100, "batch_size": 64, "unconditional": 0.4, "optimiser": "muon"}
    model = quick_fit(images, labels, clusters=clusters, learning_rate=0.01, **options)
    # An ODE's step follows the estimate half as far as a stochastic one's.
    for sampler, shift in (("ddpm", 0.15), ("cluster-ode", 0.075)):
        options = {"label": 1, "sampler": sampler, "seed": 0}
        plain, guided = (model.sample(200, guidance=w, **options).mean() for w in (1, 3))
        assert guided > plain + shift
    assert model.create_sampler(steps=5, guidance=3).sampler.call_count == 10


def test_emphasis_reduces_gray_pixels():
    # Noise makes each image distinct, and keeps its two values from being a label map.
    images = make_squares(1000) + 8 * np.random.default_rng(0).random((1000, 8, 8), np.float32)
    model = quick_fit(images, clusters=1, updates=150, learning_rate=0.01)

    def measure_gray_fraction():
        return (abs(model.sample(500, seed=0) - 127.5) < 100).mean()

    with_emphasis = measure_gray_fraction()
    model.denoiser.emphasis.fill_(1)
    assert with_emphasis < 0.85 * measure_gray_fraction()


def test_backgrounds_match_saturated_fraction():
    random = np.random.default_rng(0)
    real = torch.tensor(random.uniform(-2, 0.5, (500, 2, 4, 4))).float().clamp_min(-1)
    samples = real + torch.tensor(random.normal(0, 0.01, real.shape)).float().abs()
    backgrounds = Backgrounds(2)
    backgrounds.fit(samples, measure_saturation(real), max_threshold=0.05)
    assert (backgrounds(samples) == -1).float().mean() == pytest.approx(0.4, abs=0.01)
    assert backgrounds(samples)[samples > -0.95].equal(samples[samples > -0.95])
    assert quick_fit(make_squares(100)).denoiser.backgrounds.saturation_threshold[0] > 0


def test_emphasis_is_one_for_gaussian_images():
    images = np.random.default_rng(0).normal(size=(1000, 8, 8)).astype("f4")
    assert (quick_fit(images, clusters=1).denoiser.emphasis == 1).all()


@pytest.mark.parametrize("process", ["gaussian", "dirichlet"])
def test_image_sample_is_independent_of_batch(process):
    model = quick_fit(*make_bars(40, (64, 64, 3)), process=process, precision="float32", updates=2)
    sampler = model.create_sampler(steps=2, seed=0).sampler
    few, many = (model.sample(n, steps=2, seed=0) for n in (3, sampler.block_size + 1))
    np.testing.assert_array_equal(few, many[:3])
    # A GPU runs several blocks at once.
    *_, combined = sampler.run_chain(sampler.create_generators(range(2)))[1]
    *_, single = sampler.run_chain(sampler.create_generators(range(1, 2)))[1]
    np.testing.assert_allclose(combined.x[sampler.block_size :], single.x, atol=1e-3)


def test_guidance_requires_null_condition():
    with pytest.raises(PartitaError, match="unconditional=0; got 2"):
        quick_fit(make_bars(20)[0]).sample(1, guidance=2)


@pytest.mark.parametrize("process", ["gaussian", "dirichlet"])
def test_inpainting_preserves_and_matches_observed_pixels(process):
    model = quick_fit(make_bars(100)[0], clusters=2, process=process)
    images, mask = make_bars(10, seed=1)[0], np.arange(64).reshape(8, 8) % 8 >= 3
    filled = model.complete(images * ~mask[..., None], mask, steps=6, seed=0)
    np.testing.assert_array_equal(filled[:, ~mask], images[:, ~mask])
    assert np.abs(filled.astype(int) - images)[:, mask].mean() < 30


def test_every_sampler_is_finite_at_few_and_many_steps():
    for process in ("gaussian", "dirichlet"):
        model = quick_fit(make_bars(20, (4, 4, 1))[0].astype("f4"), process=process)
        for name in model.samplers:
            for steps in (1, 2, 3, 4, 5, 10, 20):
                sampler = model.create_sampler(steps=steps, sampler=name, seed=0).sampler
                sampler.block_size = 2
                assert next(sampler.sample_blocks(2)).x.isfinite().all()


@pytest.mark.parametrize(("steps", "sampler"), [(10, "cluster-ode"), (20, "sn")])
def test_default_sampler_depends_on_step_count(steps, sampler):
    model, options = quick_fit(make_bars(24)[0]), {"steps": steps, "seed": 0}
    named = model.sample(2, sampler=sampler, **options)
    np.testing.assert_array_equal(model.sample(2, **options), named)
