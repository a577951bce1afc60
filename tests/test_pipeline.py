import numpy as np
import pytest
import torch

import partita
from conftest import make_bars, make_soils, quick_fit
from partita import PartitaError
from partita.runtime import rng
from stand_ins import import_optional, use_local_hub

import_optional("diffusers")

from partita.pipeline import PartitaPipeline  # noqa: E402


@pytest.fixture(scope="module")
def model():
    return quick_fit(*make_bars(40), precision="float32")


@pytest.fixture
def pipeline(model):
    return PartitaPipeline(model)


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    model.save(directory := tmp_path_factory.mktemp("model"))
    return directory


def generate_images(pipeline, batch_size=2, generator=None, **options):
    options = {"num_inference_steps": 1, "output_type": "np"} | options
    return pipeline(batch_size, generator or rng.create_generator(0), **options).images


@pytest.mark.parametrize(
    ("dtype", "data_range", "display_range"),
    [
        ("uint8", (10, 200), (0, 255)),
        ("uint16", (0, 4095), (0, 65535)),
        ("float32", (0.2, 0.7), (0, 1)),
        ("float32", (-0.9, 0.8), (-1, 1)),
        ("float64", (0, 255), (0, 255)),
        ("int16", (-1000, 3000), (-1000, 3000)),
        ("int64", (0, 255), (0, 255)),
    ],
)
def test_pixels_are_scaled_to_the_unit_interval(dtype, data_range, display_range):
    bars = make_bars(40)[0]
    model = quick_fit(np.interp(bars, (bars.min(), bars.max()), data_range).astype(dtype))
    seed = int(torch.randint(2**32, (), generator=rng.create_generator(0)))
    expected = np.interp(model.sample(2, steps=0, seed=seed), display_range, (0, 1))
    arrays, tensors, images = (
        generate_images(PartitaPipeline(model), num_inference_steps=0, output_type=output_type)
        for output_type in ("np", "pt", "pil")
    )
    np.testing.assert_allclose(arrays, expected, atol=1e-6)
    np.testing.assert_array_equal(tensors.permute(0, 2, 3, 1), arrays)
    np.testing.assert_array_equal(np.stack(images), (255 * arrays).round())


@pytest.mark.parametrize(("channel_count", "mode"), [(1, "L"), (2, "LA"), (4, "RGBA")])
def test_pil_mode_matches_the_channel_count(channel_count, mode):
    pipeline = PartitaPipeline(quick_fit(make_bars(40, (8, 8, channel_count))[0]))
    images = generate_images(pipeline, num_inference_steps=0, output_type="pil")
    assert [image.mode for image in images] == [mode, mode]


def test_pipeline_rejects_table_model():
    with pytest.raises(PartitaError, match="must have the modality 'image'; got 'table'"):
        PartitaPipeline(quick_fit(make_soils(40)))


def test_pil_output_rejects_five_channels():
    pipeline = PartitaPipeline(quick_fit(make_bars(40, (8, 8, 5))[0]))
    with pytest.raises(PartitaError, match="at most 4 channels, and this model has 5"):
        pipeline()


@pytest.mark.parametrize(("class_label", "labels"), [(None, [None] * 3), ([1, 0], [1, 0, 1])])
def test_each_image_depends_only_on_its_generator(pipeline, class_label, labels):
    generators = [rng.create_generator(seed) for seed in range(3)]
    images = generate_images(pipeline, 3, generators, class_label=class_label)
    expected = [
        generate_images(pipeline, 1, rng.create_generator(seed), class_label=label)[0]
        for seed, label in enumerate(labels)
    ]
    np.testing.assert_array_equal(images, expected)
    assert len(np.unique(images, axis=0)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 2, "generator": [torch.Generator()]}, "length 1; expected batch_size=2"),
        ({"batch_size": 0, "generator": []}, "`batch_size` must be at least 1; got 0"),
        ({"output_type": "latent"}, "`output_type` must be .*; got 'latent'"),
    ],
)
def test_call_rejects_invalid_arguments(pipeline, options, message):
    with pytest.raises(PartitaError, match=message):
        pipeline(**options)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (("cpu", torch.bfloat16), {}),
        ((torch.bfloat16,), {}),
        ((), {"device": torch.device("cpu"), "dtype": torch.bfloat16}),
    ],
)
def test_to_sets_the_compute_dtype(pipeline, model, arguments, options):
    assert pipeline.to(*arguments, **options).to("cpu") is pipeline
    assert (pipeline.device, pipeline.dtype) == (torch.device("cpu"), torch.bfloat16)
    product = pipeline.model.denoiser.run_layers(torch.matmul, torch.eye(2), torch.eye(2))
    assert product.dtype == torch.bfloat16
    assert PartitaPipeline(model).dtype == torch.float32


def test_dtype_round_trip_preserves_the_samples(pipeline):
    expected = generate_images(pipeline)
    pipeline.to(torch.bfloat16).to(torch.float32)
    np.testing.assert_array_equal(generate_images(pipeline), expected)


def test_to_rejects_float16(pipeline):
    with pytest.raises(PartitaError, match=r"`dtype` must be .*; got torch\.float16"):
        pipeline.to("cpu", torch.float16)


@pytest.mark.parametrize("keyword", ["dtype", "torch_dtype"])
def test_from_pretrained_accepts_standard_keywords(model_directory, keyword):
    pipeline = PartitaPipeline.from_pretrained(
        pretrained_model_name_or_path=model_directory,
        device_map="cpu",
        use_safetensors=True,
        low_cpu_mem_usage=True,
        local_files_only=True,
        variant=None,
        **{keyword: torch.bfloat16},
    )
    assert (pipeline.device, pipeline.dtype) == (torch.device("cpu"), torch.bfloat16)


def test_from_pretrained_forwards_download_keywords(model_directory, monkeypatch):
    repository = use_local_hub(monkeypatch, model_directory)
    options = {"revision": "v1", "token": "secret", "cache_dir": "cache", "force_download": True}
    PartitaPipeline.from_pretrained("someone/bars", **options)
    assert repository.downloads == [options]


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("variant", "fp16"),
        ("custom_pipeline", "other"),
        ("use_onnx", True),
        ("torch_dtype", torch.float16),
        ("device_map", "balanced"),
        ("revision", "v1"),
        ("misspelled", 0),
    ],
)
def test_from_pretrained_rejects_keywords_by_name(model_directory, keyword, value):
    with pytest.raises(PartitaError, match=keyword):
        PartitaPipeline.from_pretrained(model_directory, **{keyword: value})


def test_save_pretrained_round_trips_and_overwrites_only_on_request(pipeline, tmp_path):
    pipeline.save_pretrained(save_directory=tmp_path, safe_serialization=True, variant=None)
    with pytest.raises(PartitaError, match="overwrite=True"):
        pipeline.save_pretrained(tmp_path)
    pipeline.save_pretrained(tmp_path, overwrite=True)
    loaded = PartitaPipeline.from_pretrained(tmp_path)
    np.testing.assert_array_equal(generate_images(loaded), generate_images(pipeline))


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("safe_serialization", False), ("variant", "a"), ("max_shard_size", 1), ("repo_id", "a/b")],
)
def test_save_pretrained_rejects_keywords_before_writing(pipeline, keyword, value, tmp_path):
    with pytest.raises(PartitaError, match=keyword):
        pipeline.save_pretrained(tmp_path, **{keyword: value})
    assert list(tmp_path.iterdir()) == []


def test_save_pretrained_pushes_privately_by_default(pipeline, tmp_path, monkeypatch):
    repository = use_local_hub(monkeypatch, tmp_path / "hub")
    pipeline.save_pretrained(tmp_path / "bars", push_to_hub=True, token="t", commit_message="Add")
    assert (repository.private, repository.commits) == (True, [("bars", "Add", "t")])
    assert partita.load(tmp_path / "hub").settings == partita.load(tmp_path / "bars").settings


def test_push_to_hub_honors_private_and_rejects_create_pr(pipeline, tmp_path, monkeypatch):
    repository = use_local_hub(monkeypatch, tmp_path)
    with pytest.raises(PartitaError, match="create_pr"):
        pipeline.push_to_hub("someone/bars", create_pr=True)
    pipeline.push_to_hub("someone/bars", private=False)
    assert repository.private is False
    assert repository.commits == [("someone/bars", "Save the model", None)]
