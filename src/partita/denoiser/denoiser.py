"""The network with its heads, the prior and the clusters' Gaussians: every tensor of a model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from partita.clusters.full import FullGaussians
from partita.clusters.gaussians import ClusterGaussians, GaussianSelector
from partita.clusters.spectral import SpectralGaussians
from partita.data.tables.mixed_codec import AnyTableCodec
from partita.data.tables.regression_features import RegressionFeatures
from partita.denoiser.backgrounds import Backgrounds
from partita.denoiser.calibration import Calibration
from partita.denoiser.config import ModelConfig
from partita.denoiser.heads import LabelHead, MomentHeads
from partita.denoiser.preconditioning import PRECONDITIONERS, Estimate
from partita.denoiser.regressor import CellRegressor
from partita.denoiser.solver_tables import SolverTables
from partita.denoiser.student import Student
from partita.errors import PartitaError
from partita.nets.adopted import AdoptedNetwork
from partita.nets.base import Condition, Network, Signature
from partita.nets.custom import CustomModule, CustomNetwork
from partita.nets.mlp import MLP
from partita.nets.unet import UNet
from partita.priors.autoregressive import AutoregressivePrior
from partita.priors.base import Prior
from partita.priors.categorical import CategoricalPrior
from partita.processes.base import Belief, Moments, Process, broadcast_per_sample
from partita.processes.schedules import interpolate
from partita.runtime import rng
from partita.runtime.hardware import has_bfloat16
from partita.runtime.torch_state import use_torch_defaults
from partita.settings import AdoptedShape, CustomShape, MLPShape, UNetShape

_EMPHASIS_KNOT_COUNT = 5

_GAUSSIANS: dict[str, Callable[[int, tuple[int, ...]], ClusterGaussians]] = {
    "full": FullGaussians,
    "spectral": SpectralGaussians,
}
_NETWORKS: dict[type, Callable[[Any, Signature], Network]] = {
    MLPShape: MLP,
    UNetShape: UNet,
    AdoptedShape: AdoptedNetwork,
}


class Denoiser(nn.Module):
    """The modules that `config.architecture` describes, on `device`, in evaluation mode.

    `module` is the user's own network, if the architecture has one. It is copied.

    Attributes:
        emphasis: The factor on the network's correction in sampling, at evenly spaced times.
    """

    emphasis: Tensor | None

    @use_torch_defaults()
    def __init__(
        self, config: ModelConfig, device: torch.device, module: CustomModule | None = None
    ) -> None:
        super().__init__()
        architecture, shape = config.architecture, config.space.shape
        if module is not None and not architecture.has_custom_network:
            raise PartitaError("`network` applies only to a model of the user's own module.")
        self.config = config
        self.device = device
        self.process: Process = config.process.build_process(config.space, device)
        self.preconditioner_type = PRECONDITIONERS[architecture.preconditioning]
        self.uses_autocast = architecture.precision == "bfloat16" and has_bfloat16(device)

        self.prior = _create_prior(config)
        self.gaussians = _GAUSSIANS[architecture.covariance](
            config.cluster_count + config.has_null_condition, shape
        )

        corrections = architecture.corrections
        emphasis = torch.ones(_EMPHASIS_KNOT_COUNT) if "emphasis" in corrections else None
        self.register_buffer("emphasis", emphasis)
        self.calibration = Calibration(shape[0]) if "calibration" in corrections else None
        self.backgrounds = Backgrounds(shape[0]) if "backgrounds" in corrections else None
        self.fitted = SolverTables() if architecture.fitted_solver else None
        self.regressor = _create_regressor(config) if architecture.has_regressor else None

        self.moments: MomentHeads | None = None
        self.label_network: Network | None = None
        self.label_head: LabelHead | None = None
        self.student: Student | None = None
        # A seed's initial weights depend on the order of these.
        with rng.fork_global_rng(config.training.seed, "weights"):
            self.network = self._create_network(module, has_decoder=True)
            self.head = self.network.create_head(self.preconditioner_type.output_count)
            if config.process.has_moment_heads:
                self.moments = MomentHeads(self.network, self.process, config)
            if architecture.has_label_network:
                self.label_network = self._create_network(module, has_decoder=False)
            if config.cluster_count > 1:
                self.label_head = LabelHead(self.network, config.cluster_count, shape)
        if architecture.has_student:
            self.student = Student(self.network, self.head)
        self.to(device).eval().requires_grad_(False)

    def forward(
        self,
        state: Tensor,
        t: Tensor,
        condition: Condition,
        select_gaussians: GaussianSelector | None = None,
        student: Student | None = None,
    ) -> DenoiserOutput:
        """Run the trunk of the network.

        Args:
            state: The process's state, (B, ...).
            t: Its time, (B,) or ().
            condition: Each sample's class, augmentation and tokens.
            select_gaussians: A cached replacement for `gaussians.select`.
            student: Replaces the network. Its output has only a mean.
        """
        if select_gaussians is None:
            select_gaussians = self.gaussians.select
        return DenoiserOutput(self, state, t, condition, select_gaussians, student)

    def attach_student(self, student: Student) -> None:
        """Add `student`, in place of any earlier one."""
        architecture = replace(self.config.architecture, has_student=True)
        self.config, self.student = replace(self.config, architecture=architecture), student

    @property
    def custom_module(self) -> nn.Module | None:
        """The copy of the user's own network, if there is one."""
        return self.network.module if isinstance(self.network, CustomNetwork) else None

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Load a state dict. A mismatch with the user's own network is the user's error."""
        try:
            self.load_state_dict(tensors)
        except RuntimeError as error:
            if self.custom_module is None:
                raise
            raise PartitaError(
                f"`network` must have the parameters of the module that was trained; got "
                f"{type(self.custom_module).__name__}. {' '.join(str(error).split())}"
            ) from None

    def copy_to(self, device: torch.device) -> Denoiser:
        """Return a copy on `device`. `nn.Module.to` would leave the process's tensors behind."""
        denoiser = Denoiser(self.config, device, self.custom_module)
        denoiser.load_state_dict(self.state_dict())
        return denoiser

    def run_layers[Result](self, layers: Callable[..., Result], *inputs: object) -> Result:
        """Call `layers` in the network's precision. The maths around them stays in float32."""
        with torch.autocast(self.device.type, torch.bfloat16, self.uses_autocast):
            return layers(*inputs)

    def correct_samples(self, x: Tensor) -> Tensor:
        """Apply the fitted corrections to the result of a reverse chain."""
        for correction in (self.calibration, self.backgrounds):
            if correction is not None:
                x = correction(x)
        return x

    def invert_corrections(self, x: Tensor) -> Tensor:
        """Return the chain's result that `correct_samples` maps to `x`."""
        return x if self.calibration is None else self.calibration.invert(x)

    def _create_network(self, module: CustomModule | None, has_decoder: bool) -> Network:
        config, architecture = self.config, self.config.architecture
        class_count = len(config.classes) + config.has_null_condition
        # An adopted network is frozen, so it could not learn an embedding of the cluster.
        embeds_cluster = architecture.has_label_network and config.training.is_pretrained
        signature = Signature(
            shape=config.space.shape,
            cluster_count=config.cluster_count + config.has_null_condition,
            class_count=class_count if architecture.is_conditional else 0,
            is_augmented=config.training.augment > 0,
            time_span=architecture.time_span,
            input_count=self.preconditioner_type.input_count,
            has_decoder=has_decoder,
            has_label_network=has_decoder and embeds_cluster,
            vocabulary=config.space.vocabulary,
        )
        if isinstance(architecture.network, CustomShape):
            return CustomNetwork(architecture.network, signature, module)
        return _NETWORKS[type(architecture.network)](architecture.network, signature)


def _create_prior(config: ModelConfig) -> Prior:
    if config.space.vocabulary is None:
        return CategoricalPrior(len(config.classes), config.cluster_count)
    with rng.fork_global_rng(config.training.seed, "prior weights"):
        return AutoregressivePrior(config.classes, config.cluster_count, config.space.vocabulary)


def _create_regressor(config: ModelConfig) -> CellRegressor:
    assert isinstance(config.codec, AnyTableCodec)
    with rng.fork_global_rng(config.training.seed, "regressor weights"):
        return CellRegressor(RegressionFeatures(config.codec.schema, len(config.classes)))


class DenoiserOutput:
    """One network call. The trunk runs immediately, and the decoder once the cluster is known."""

    def __init__(
        self,
        denoiser: Denoiser,
        state: Tensor,
        t: Tensor,
        condition: Condition,
        select_gaussians: GaussianSelector,
        student: Student | None = None,
    ) -> None:
        self.denoiser = denoiser
        self.layers = denoiser if student is None else student
        self.emphasis = denoiser.emphasis if student is None else None
        self.state = state
        self.t = t
        self.condition = condition
        self.select_gaussians = select_gaussians
        self.preconditioner = denoiser.preconditioner_type(
            denoiser.process, denoiser.gaussians, state, t
        )
        self.inputs = self.preconditioner.compute_inputs()
        self.trunk = denoiser.run_layers(self.layers.network.encode, *self.inputs, condition)

    def compute_cluster_logits(self) -> Tensor:
        """Return `log p(k | x_t)` up to a constant per row, (B, K)."""
        denoiser, head = self.denoiser, self.denoiser.label_head
        log_prior = denoiser.prior.get_cluster_weights(self.condition.classes).log()
        if head is None:
            return log_prior.expand(len(self.state), -1)
        trunk = self.trunk
        if denoiser.label_network is not None:
            trunk = denoiser.run_layers(denoiser.label_network.encode, *self.inputs, self.condition)
        output = denoiser.run_layers(lambda: head.layers(denoiser.network.summarize(trunk)))
        return head.compute_log_likelihood(output.float(), *self.get_observation()) + log_prior

    def cluster_weights(self) -> Tensor:
        return self.compute_cluster_logits().softmax(-1)

    def get_observation(self) -> tuple[Tensor, Tensor]:
        """Return the state as signal plus white noise, and that noise's standard deviation."""
        process = self.denoiser.process
        return process.observe(self.state, self.t), process.level(self.t)

    def estimate(self, cluster: Tensor, emphasis: Tensor | None = None) -> Estimate:
        """Run the decoder for `cluster`, (B,), and keep its last features for `run_head`."""

        def decode(cluster_input: Tensor | None) -> Tensor:
            network = self.layers.network
            self.features = self.denoiser.run_layers(
                network.decode, self.trunk, cluster, cluster_input
            )
            output = self.run_head(self.layers.head)
            return output if emphasis is None else output * broadcast_per_sample(emphasis, output)

        return self.preconditioner.estimate(decode, cluster, self.select_gaussians)

    def run_head(self, head: nn.Module) -> Tensor:
        return self.denoiser.run_layers(head, self.features).float()

    def belief(self, cluster: Tensor, moments: Moments) -> Belief:
        knots, heads = self.emphasis, self.denoiser.moments
        estimate = self.estimate(cluster, None if knots is None else interpolate(knots, self.t))
        # At high noise a small error in a predicted ε is a large one in x, whose range is known.
        bound = self.denoiser.config.space.bound
        mean = estimate.mean.clamp(-bound, bound)
        if moments is Moments.MEAN:
            return Belief(mean, cluster)
        assert heads is not None
        if moments is Moments.SHARED_VARIANCE:
            variance = heads.compute_shared_variance(estimate, self.t, cluster)
        else:
            output = self.run_head(heads.second)
            observation, sigma = self.get_observation()
            unit = heads.compute_unit_variance(estimate, self.t, cluster)
            variance = heads.compute_variance(output, unit, observation - estimate.mean, sigma)
        variance = variance.clamp(0, bound**2)
        third = self.run_head(heads.third) * variance**1.5 if moments is Moments.SKEW else None
        return Belief(mean, cluster, variance, third)
