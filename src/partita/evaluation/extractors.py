"""Load pretrained vision models, without executing stored code and without printing."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from partita.errors import PartitaError, require_extra
from partita.runtime.hardware import has_bfloat16

# From float32 RGB in [0, 1] on the CPU, (B, 3, H, W), to features on the device, (B, D).
type Extractor = Callable[[Tensor], Tensor]

DINOV2_IMAGE_SIZE = 112

_IMAGENET_MEAN_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
# Of the published weights-inception-2015-12-05-6726825d.pth.
_INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
_PROBE_IMAGE_SIZE = 224


def load_inception(source: str, device: torch.device) -> Extractor:
    """Load torch-fidelity's Inception v3. `source` is `inception`, or a file of its weights."""
    with require_extra("Inception", "inception"):
        from torch_fidelity import feature_extractor_inceptionv3 as inception

    with _convert_load_errors(source):
        path = _download_file(inception.URL_INCEPTION_V3) if source == "inception" else Path(source)
        weights = _read_safe_weights(path)
        model = inception.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], weights)
    model.to(device)
    return lambda rgb: model(_quantize_pixels(rgb).to(device))[0]


def load_dinov2(source: str, device: torch.device) -> Extractor:
    """Load DINOv2 to run at half its processor's resolution, with a quarter of the tokens.

    Its matrix products are in bfloat16 where that is faster. The other networks stay in float32,
    as their scores are compared with published ones.
    """
    with _convert_load_errors(source), _silence_transformers():
        model = _load_transformers_model(source)
    model.to(device)
    mean, std = _IMAGENET_MEAN_STD.to(device)

    def extract_features(rgb: Tensor) -> Tensor:
        normalized = (rgb.to(device) - mean) / std
        is_downsampled = max(rgb.shape[2:]) > DINOV2_IMAGE_SIZE
        pixels = interpolate(
            normalized, DINOV2_IMAGE_SIZE, mode="bicubic", antialias=is_downsampled
        )
        with torch.autocast(device.type, torch.bfloat16, has_bfloat16(device)):
            return model(pixels).pooler_output.float()

    return extract_features


def load_vision_model(source: str, device: torch.device) -> Extractor:
    """Load a `transformers` model with its image processor.

    The features are the pooled output if the checkpoint has its weights, or else are pooled from
    the last hidden state.
    """
    with _convert_load_errors(source), _silence_transformers():
        from transformers import AutoImageProcessor

        model = _load_transformers_model(source)
        # The default backend, and so the scores, would depend on whether torchvision is installed.
        processor = AutoImageProcessor.from_pretrained(
            source, backend="pil", trust_remote_code=False
        )
        # An image-text model, such as CLIP, needs text in `forward`.
        forward = getattr(model, "get_image_features", model)

        def run_model(rgb: Tensor) -> Any:
            images = list(_quantize_pixels(rgb).numpy())
            inputs = processor(images, input_data_format="channels_first", return_tensors="pt")
            return forward(**inputs.to(dtype=torch.float32).to(model.device), return_dict=True)

        probe = torch.linspace(0, 1, _PROBE_IMAGE_SIZE).expand(1, 3, _PROBE_IMAGE_SIZE, -1)
        output = run_model(probe)
        pooled = output.get("pooler_output")
        has_trained_pooler = pooled is not None and bool(pooled.isfinite().all())
        has_class_token = any(name.endswith("cls_token") for name in model.state_dict())

        def pool_output(output: Any) -> Tensor:
            if has_trained_pooler:
                return output.pooler_output.flatten(1)
            hidden = output.last_hidden_state
            if hidden.ndim == 4:
                return hidden.mean((2, 3))
            # A view would keep every token of every batch in memory.
            return hidden[:, 0].clone() if has_class_token else hidden.mean(1)

        features = pool_output(output)
        if not features.isfinite().all():
            raise ValueError("its checkpoint lacks weights that the features depend on")
        if not torch.allclose(features, pool_output(run_model(probe))):
            raise ValueError("its features are random, as those of a model that masks patches are")
    model.to(device)
    return lambda rgb: pool_output(run_model(rgb))


def _load_transformers_model(source: str) -> Any:
    """Load in float32 on the CPU. Weights that the checkpoint lacks are NaN instead of random."""
    from transformers import AutoModel

    model, loading_info = AutoModel.from_pretrained(
        source,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    for name, tensor in model.state_dict().items():
        if name in loading_info["missing_keys"] and tensor.is_floating_point():
            tensor.fill_(torch.nan)
    return model.eval().requires_grad_(False)


def _download_file(url: str) -> Path:
    """Return the file's path in torch's checkpoint cache, downloading it if it is not there."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), progress=False)
    return path


def _read_safe_weights(path: Path) -> io.BytesIO:
    """Return a checkpoint that is safe for torch-fidelity, which unpickles without restriction."""
    content = path.read_bytes()
    # The published file predates the zip format, which `weights_only=True` requires.
    if hashlib.sha256(content).hexdigest() == _INCEPTION_SHA256:
        return io.BytesIO(content)
    try:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        tensors = {str(name): Tensor.detach(tensor) for name, tensor in state.items()}
    except Exception as error:  # torch's own message recommends weights_only=False
        raise ValueError(
            f"{path} is neither the published Inception file nor a state dict of tensors saved "
            f"by PyTorch 1.6 or later"
        ) from error
    buffer = io.BytesIO()
    torch.save(tensors, buffer)
    buffer.seek(0)
    return buffer


def _quantize_pixels(rgb: Tensor) -> Tensor:
    return (255 * rgb).round().byte()


@contextmanager
def _convert_load_errors(source: str) -> Iterator[None]:
    """Raise PartitaError for any failure: the loaders' exceptions have no common base class."""
    try:
        yield
    except PartitaError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".:")
        raise PartitaError(
            f"Cannot load --features {source!r}: {reason}. Expected the hub id or directory of a "
            f"transformers vision model with safetensors weights and an image processor, "
            f"`inception`, or a file of Inception v3 weights. A download needs a connection."
        ) from error


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Disable the progress bars and warnings of transformers and the hub client, temporarily."""
    with require_extra("Scoring images"):
        from transformers import logging as transformers_logging
    from huggingface_hub import logging as hub_logging
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars(), ExitStack() as stack:
        for logging in (transformers_logging, hub_logging):
            stack.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        previous_hook = transformers_logging.set_tqdm_hook(
            lambda create_bar, args, kwargs: create_bar(*args, **kwargs | {"disable": True})
        )
        stack.callback(transformers_logging.set_tqdm_hook, previous_hook)
        yield
