import hashlib
import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import interpolate

import partita
from conftest import make_bars
from partita import PartitaError
from partita.evaluation import extractors
from partita.evaluation.features import DEFAULT_FEATURES, FeatureNetwork
from partita.evaluation.statistics import FeatureStatistics
from partita.runtime import rng
from partita.runtime.distributed import SINGLE_PROCESS
from stand_ins import import_optional, save_features

IMAGES = make_bars(3)[0]
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = ENCODER | {"image_size": 32, "patch_size": 16}
IMAGE_TEXT = {"vision_config": VISION, "text_config": ENCODER | {"vocab_size": 8}}
RESNET = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
MEAN, STD = [0.1, 0.2, 0.3], [0.9, 0.6, 0.4]


def embed_images(source, images=IMAGES):
    network = FeatureNetwork(str(source), SINGLE_PROCESS, "cpu")
    return network.embed_images(images, np.arange(len(images)), (0, 255))


def save_model(directory, class_name, config, dtype=torch.float32):
    """Save a random model with a processor that resizes to 32 pixels; return it in float32."""
    transformers = import_optional("transformers")
    model_class = getattr(transformers, class_name)
    with rng.fork_global_rng(0):
        model = model_class(model_class.config_class(**config))
    model.to(dtype).save_pretrained(directory)
    processor = transformers.ViTImageProcessorPil(size=32, image_mean=MEAN, image_std=STD)
    processor.save_pretrained(directory)
    return model.float().eval().requires_grad_(False)


def preprocess_images(images):
    resized = [Image.fromarray(x).resize((32, 32), Image.Resampling.BILINEAR) for x in images]
    return torch.tensor((np.stack(resized) / 255 - MEAN) / STD).permute(0, 3, 1, 2).float()


@pytest.mark.parametrize(
    ("class_name", "config", "compute_expected"),
    [
        ("CLIPModel", IMAGE_TEXT, lambda m, x: m.visual_projection(m.vision_model(x)[1])),
        ("SiglipModel", IMAGE_TEXT, lambda m, x: m.vision_model(x).pooler_output),
        ("CLIPVisionModel", VISION, lambda m, x: m(x).pooler_output),
        ("ViTModel", VISION, lambda m, x: m(x).pooler_output),
        ("ViTForImageClassification", VISION, lambda m, x: m.vit(x).last_hidden_state[:, 0]),
        ("IJepaModel", VISION, lambda m, x: m(x).last_hidden_state.mean(1)),
        ("ResNetForImageClassification", RESNET, lambda m, x: m.resnet(x)[0].mean((2, 3))),
    ],
)
def test_features_use_the_processor_and_only_saved_weights(
    class_name, config, compute_expected, tmp_path
):
    model = save_model(tmp_path, class_name, config)
    expected = compute_expected(model, preprocess_images(IMAGES))
    torch.testing.assert_close(embed_images(tmp_path), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_checkpoint_of_any_dtype_runs_in_float32(dtype, tmp_path):
    model = save_model(tmp_path, "ViTModel", VISION, dtype)
    expected = model(preprocess_images(IMAGES)).pooler_output
    torch.testing.assert_close(embed_images(tmp_path), expected)


@pytest.mark.parametrize(("size", "antialias"), [(8, False), (120, True)])
def test_default_network_runs_at_112_pixels(size, antialias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_features(DEFAULT_FEATURES)
    images = make_bars(3, (size, size, 3))[0]
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    normalized = ((torch.from_numpy(images) / 255 - mean) / std).permute(0, 3, 1, 2)
    pixels = interpolate(normalized, 112, mode="bicubic", antialias=antialias)
    model = import_optional("transformers").AutoModel.from_pretrained(DEFAULT_FEATURES)
    torch.testing.assert_close(embed_images(DEFAULT_FEATURES, images), model(pixels).pooler_output)
    assert (
        FeatureNetwork(DEFAULT_FEATURES, SINGLE_PROCESS).name
        == "facebook/dinov2-small at 112 pixels"
    )


def test_statistics_from_other_preprocessing_are_rejected(tmp_path):
    save_features(tmp_path)
    statistics = FeatureStatistics.from_vectors(
        embed_images(tmp_path), f"{tmp_path} at 112 pixels", "", np.array([[0] * 3, [255] * 3])
    )
    statistics.write_file(tmp_path / "real.npz")
    with pytest.raises(PartitaError, match=r"at 112 pixels; expected .* with its image processor"):
        partita.evaluate(tmp_path / "real.npz", IMAGES, features=str(tmp_path))


def test_checkpoint_without_required_weights_is_rejected(tmp_path):
    save_model(tmp_path, "ViTModel", VISION)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["embeddings.position_embeddings"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(PartitaError, match="lacks weights"):
        embed_images(tmp_path)


def test_model_with_random_masking_is_rejected(tmp_path):
    save_model(tmp_path, "ViTMAEModel", VISION | {"patch_size": 4})
    with pytest.raises(PartitaError, match="features are random"):
        embed_images(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "preprocessor_config.json"])
def test_empty_or_missing_model_file_raises_partita_error(name, tmp_path):
    save_features(tmp_path)
    (tmp_path / name).write_bytes(b"")
    with pytest.raises(PartitaError, match="Cannot load --features"):
        embed_images(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(PartitaError, match="Cannot load --features"):
        embed_images(tmp_path)


def test_custom_model_code_is_rejected_without_a_prompt(tmp_path, capsys):
    import_optional("transformers")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "x", "auto_map": auto_map}))
    with pytest.raises(PartitaError, match="custom code"):
        embed_images(tmp_path)
    assert capsys.readouterr().out == ""


def test_loading_prints_nothing_and_restores_logging(tmp_path, monkeypatch, caplog, capsys):
    save_model(tmp_path, "ViTForImageClassification", VISION)
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    capsys.readouterr()
    embed_images(tmp_path)
    assert (caplog.text, *capsys.readouterr()) == ("", "", "")
    import_optional("transformers").AutoModel.from_pretrained(tmp_path)
    assert "pooler" in caplog.text
    assert "Loading weights" in capsys.readouterr().err


def test_unavailable_device_is_rejected():
    with pytest.raises(PartitaError, match="abacus"):
        FeatureNetwork(DEFAULT_FEATURES, SINGLE_PROCESS, "abacus")


@pytest.fixture
def inception():
    return pytest.importorskip(
        "torch_fidelity.feature_extractor_inceptionv3", reason="it comes with the `inception` extra"
    )


class FileCreator:
    """Creates `path` when it is unpickled without restriction."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize("is_download", [False, True])
def test_inception_weights_cannot_execute_code(
    is_download, is_zip, inception, tmp_path, monkeypatch
):
    weights, marker = tmp_path / "weights.pth", tmp_path / "marker"
    torch.save({"fc.weight": FileCreator(marker)}, weights, _use_new_zipfile_serialization=is_zip)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(inception, "URL_INCEPTION_V3", weights.as_uri())
    with pytest.raises(PartitaError, match="Cannot load --features"):
        embed_images("inception" if is_download else weights)
    assert not marker.exists()
    torch.load(weights, weights_only=False)
    assert marker.exists()


@pytest.mark.usefixtures("inception")
@pytest.mark.parametrize("content", [b"", b"text", [1], {"fc.weight": 1}, {"x": torch.ones(1)}])
def test_file_without_inception_weights_raises_partita_error(content, tmp_path):
    path = tmp_path / "weights.pth"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    with pytest.raises(PartitaError, match=r"Cannot load --features .*weights\.pth"):
        embed_images(path)


def test_inception_features_equal_torch_fidelity(inception, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patches, rng.fork_global_rng(0):
        patches.setattr(inception, "load_state_dict_from_url", lambda *_, **__: {})
        patches.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        model = inception.FeatureExtractorInceptionV3("reference", ["2048"])
    for weight in model.parameters():
        if weight.ndim == 4:  # keeps the activations from vanishing with depth
            torch.nn.init.kaiming_normal_(weight, generator=rng.create_generator(0))
    (expected,) = model(torch.from_numpy(IMAGES[:1]).permute(0, 3, 1, 2))
    weights = tmp_path / "weights.pth"
    torch.save(model.state_dict(), weights)
    assert torch.equal(embed_images(weights, IMAGES[:1]), expected)

    # The published file has the format from before PyTorch 1.6, and is trusted by its digest.
    torch.save(model.state_dict(), weights, _use_new_zipfile_serialization=False)
    digest = hashlib.sha256(weights.read_bytes()).hexdigest()
    monkeypatch.setattr(extractors, "_INCEPTION_SHA256", digest)
    monkeypatch.setattr(inception, "URL_INCEPTION_V3", weights.as_uri())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    assert torch.equal(embed_images("inception", IMAGES[:1]), expected)
    assert (tmp_path / "cache/hub/checkpoints/weights.pth").is_file()
    assert capsys.readouterr() == ("", "")
