"""The peer of the image benchmarks: diffusers' networks, training loop and schedulers."""

from collections.abc import Mapping
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers import DDPMScheduler, SchedulerMixin, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel
from torch import Tensor, nn

from common import UNLIMITED_UPDATES
from partita.data.dataset import Dataset
from partita.runtime.hardware import has_bfloat16, select_device
from partita.settings import UNetShape

TRAINING_SCHEDULER = DDPMScheduler(
    beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction"
)

_SOLVERS = {
    "ddpm": DDPMScheduler,
    "ddim": diffusers.DDIMScheduler,
    "dpm++": diffusers.DPMSolverMultistepScheduler,
    "unipc": diffusers.UniPCMultistepScheduler,
    "deis": diffusers.DEISMultistepScheduler,
}
_SPACINGS = {name: {"timestep_spacing": name} for name in ("linspace", "leading", "trailing")}
_SPACINGS["karras"] = {"use_karras_sigmas": True}
SCHEDULERS = [
    f"{solver}/{spacing}"
    for solver in _SOLVERS
    for spacing in _SPACINGS
    if spacing != "karras" or solver not in ("ddpm", "ddim")
]

_WARMUP_DIVISOR = 20
_MAX_GRADIENT_NORM = 1.0
_SAMPLING_BATCH_SIZE = 32


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def build_small_network(channel_count: int, **options: Any) -> UNet2DModel:
    """Build a U-Net of about 1.1M parameters, with further `options` of `UNet2DModel`.

    It has three resolutions. Two would be slower, as the middle block's attention would span more
    positions.
    """
    return UNet2DModel(
        in_channels=channel_count,
        out_channels=channel_count,
        block_out_channels=(32, 64, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        norm_num_groups=8,  # the default of 32 would normalise each of 32 channels separately
        **options,
    )


def build_equivalent_network(shape: UNetShape, channel_count: int) -> UNet2DModel:
    """Build diffusers' closest match to `shape`, the network of a preset."""
    prefixes = ["Attn" if depth in shape.attention else "" for depth in range(len(shape.widths))]
    return UNet2DModel(
        in_channels=channel_count,
        out_channels=channel_count,
        block_out_channels=shape.widths,
        layers_per_block=shape.blocks,
        down_block_types=tuple(f"{prefix}DownBlock2D" for prefix in prefixes),
        up_block_types=tuple(f"{prefix}UpBlock2D" for prefix in reversed(prefixes)),
        attention_head_dim=shape.widths[-1] // (shape.heads or 4),
        resnet_time_scale_shift="scale_shift" if shape.scale_shift else "default",
        dropout=shape.dropout,
    )


class PeerTrainer:
    """The loop of diffusers' training example, with the data already on the device.

    Unlike the example's defaults, it is tuned for short runs. It predicts velocity on the cosine
    schedule, and its high learning rate warms up and then decays to 0 over `total_update_count`.
    A pretrained network has its own `scheduler`, and may predict the noise.
    """

    def __init__(
        self,
        network: UNet2DModel,
        dataset: Dataset,
        batch_size: int,
        bfloat16: bool = True,
        channels_last: bool = False,
        total_update_count: int = UNLIMITED_UPDATES,
        learning_rate: float = 2e-3,
        scheduler: DDPMScheduler = TRAINING_SCHEDULER,
    ) -> None:
        self.scheduler = scheduler
        self.device = select_device()
        self.batch_size = batch_size
        self.uses_bfloat16 = bfloat16
        self.memory_format = torch.channels_last if channels_last else torch.contiguous_format
        self.network = network.to(self.device, memory_format=self.memory_format)
        self.codec = dataset.codec
        self.images = dataset.compact.to(self.device)
        self.labels = dataset.labels if network.config.num_class_embeds else None
        self.ema = EMAModel(network.parameters(), use_ema_warmup=True, power=0.75)
        self.optimizer = torch.optim.AdamW(
            network.parameters(), learning_rate, (0.9, 0.99), weight_decay=1e-6, fused=bfloat16
        )
        self.lr_scheduler = get_cosine_schedule_with_warmup(
            self.optimizer, total_update_count // _WARMUP_DIVISOR, total_update_count
        )

    def run_updates(self, update_count: int) -> None:
        for _ in range(update_count):
            self._compute_loss(torch.randint(len(self.images), (self.batch_size,))).backward()
            nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
            self.optimizer.step()
            self.lr_scheduler.step()
            self.optimizer.zero_grad()
            self.ema.step(self.network.parameters())

    def apply_ema(self) -> UNet2DModel:
        """Replace the network's weights by their moving average, and return it for evaluation."""
        self.ema.copy_to(self.network.parameters())
        return self.network.eval()

    def _compute_loss(self, indices: Tensor) -> Tensor:
        x = self.codec.encode(self.images[indices]).contiguous(memory_format=self.memory_format)
        labels = None if self.labels is None else self.labels[indices].to(self.device)
        noise = torch.randn_like(x)
        config = self.scheduler.config
        t = torch.randint(config.num_train_timesteps, (len(x),), device=self.device)
        with torch.autocast(self.device.type, torch.bfloat16, self.uses_bfloat16):
            prediction = self.network(self.scheduler.add_noise(x, noise, t), t, labels).sample
        predicts_noise = config.prediction_type == "epsilon"
        target = noise if predicts_noise else self.scheduler.get_velocity(x, noise, t)
        return nn.functional.mse_loss(prediction.float(), target)


@torch.no_grad()
def run_peer_chain(
    network: UNet2DModel,
    scheduler: SchedulerMixin,
    noise: Tensor,
    step_count: int,
    labels: Tensor | None = None,
) -> Tensor:
    """Run the loop of diffusers' pipelines from `noise`, (B, C, H, W), in bfloat16 if supported."""
    scheduler.set_timesteps(step_count, device=noise.device)
    x = noise * scheduler.init_noise_sigma
    for t in scheduler.timesteps:
        with torch.autocast(noise.device.type, torch.bfloat16, has_bfloat16(noise.device)):
            output = network(x.contiguous(memory_format=torch.channels_last), t, labels).sample
        x = scheduler.step(output.float(), t, x).prev_sample
    return x


def generate_peer_images(
    network: UNet2DModel,
    scheduler_config: Mapping[str, Any],
    scheduler_name: str,
    step_count: int,
    image_count: int,
    seed: int = 0,
) -> np.ndarray:
    """Generate uint8 images, (N, H, W, C), with uniformly random classes if `network` has any.

    Args:
        scheduler_config: That of the scheduler with which `network` was trained.
        scheduler_name: One of `SCHEDULERS`.
    """
    solver, spacing = scheduler_name.split("/")
    scheduler = _SOLVERS[solver].from_config(scheduler_config, **_SPACINGS[spacing])
    device, config = select_device(), network.config
    network.to(device, memory_format=torch.channels_last)
    torch.manual_seed(seed)
    all_noise = torch.randn(image_count, config.in_channels, config.sample_size, config.sample_size)
    batches = []
    for noise in all_noise.split(_SAMPLING_BATCH_SIZE):
        labels = None
        if config.num_class_embeds:
            labels = torch.randint(config.num_class_embeds, (len(noise),)).to(device)
        batches.append(run_peer_chain(network, scheduler, noise.to(device), step_count, labels))
    pixels = 127.5 * (torch.cat(batches).clamp(-1, 1) + 1)
    return pixels.round().byte().permute(0, 2, 3, 1).cpu().numpy()
