"""Reverse chains of a denoiser, in the space of its codec."""

import math
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from partita.clusters.gaussians import GaussianBatch
from partita.data.raw import RawData, Samples
from partita.denoiser.denoiser import Denoiser
from partita.errors import PartitaError
from partita.nets.base import Condition
from partita.priors.base import Assignment
from partita.processes.chain import Predictor, Step
from partita.runtime import rng
from partita.runtime.arguments import convert_seed, require_type
from partita.runtime.distributed import SINGLE_PROCESS, DistributedContext
from partita.runtime.torch_state import use_torch_defaults
from partita.sampling.chain_setup import ChainSetup, InitialValues
from partita.sampling.classes import ClassSelection
from partita.sampling.conditioning import Conditioning, Observations, concatenate_observations
from partita.sampling.guidance import add_guidance, validate_guidance
from partita.sampling.options import SamplingOptions, SamplingRecipe
from partita.sampling.registry import get_merge, get_sampler, resolve_sampler_name

_MAX_STEPS = 10_000
_BLOCKS_PER_ACCELERATOR_BATCH = 16
# One block of rows is too small to divide among a CPU's threads, and one of images fills its cache.
_BLOCKS_PER_TABLE_BATCH = 4
# These first blocks of a table are sampled singly, so that few rows cost no whole batch.
_SINGLE_BLOCK_COUNT = 8
# A wider table's block is large enough by itself.
_MAX_BATCHED_VALUE_COUNT = 256


class Block(NamedTuple):
    """One block of encoded samples, `x`, each followed by any tokens, and their class indices.

    Only the first `requested_count` were requested.
    """

    block_index: int
    requested_count: int
    x: Tensor
    classes: Tensor


class Sampler:
    """The validated `options`, with the defaults of `recipe` filled in.

    Samples come in blocks of a size that the model fixes, each with its own generator. So sample
    `i` of a seed does not depend on the sample count, the batch size or the number of processes.

    Attributes:
        name: A key of `SAMPLERS`.
        call_count: The number of network calls for each sample.
        times: The times at which the denoiser is called, (`step_count`,).
    """

    @use_torch_defaults()
    def __init__(
        self,
        denoiser: Denoiser,
        recipe: SamplingRecipe,
        options: SamplingOptions,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        config = denoiser.config
        self.denoiser = denoiser
        self.recipe = recipe
        self.options = options
        self.distributed = distributed
        self.block_size = config.space.block_size
        self.step_count = self._resolve_step_count()
        self.seed = self._resolve_seed()
        self.name = resolve_sampler_name(config, recipe, options, self.step_count)
        self._spec = get_sampler(self.name, config)
        if self._spec.validate_options is not None:
            self._spec.validate_options(options, self.step_count)
        self._merge = get_merge(options.merge)
        self.classes = ClassSelection(denoiser, options.label)
        self._initial = InitialValues(denoiser, options, recipe.starts_from_gaussians)

        if self._spec.build_time_grid is None:
            times = recipe.build_time_grid(config, denoiser.process, self.step_count)
        else:
            times = self._spec.build_time_grid(denoiser, self.step_count)
        self.times = times.to(denoiser.device)

        self.call_count = self.step_count
        if options.merge == "label" and denoiser.label_network is not None:
            self.call_count += self.step_count
        if options.guidance != 1:
            validate_guidance(config, options.guidance)
            self.call_count += self.step_count

    def sample_blocks(
        self, count: int, get_observations: Callable[[int], Observations] | None = None
    ) -> Iterator[Block]:
        """Yield the blocks that contain the first `count` samples, on every rank.

        Args:
            count: The number of samples.
            get_observations: Returns the observations of the block with a given index.
        """
        self._validate_count(count)
        distributed, block_count = self.distributed, math.ceil(count / self.block_size)
        has_observations = get_observations is not None
        start = 0
        while start < block_count:
            remaining_count = math.ceil((block_count - start) / distributed.world_size)
            per_rank = self._choose_block_count(start, remaining_count, has_observations)
            rank_start = start + distributed.rank * per_rank
            x, classes = self._sample_batch(
                range(rank_start, rank_start + per_rank), get_observations
            )
            x, classes = distributed.all_gather(x), distributed.all_gather(classes).cpu()
            if not x.isfinite().all():
                raise PartitaError("The network's output is not finite. Train the model again.")
            blocks = zip(x.split(self.block_size), classes.split(self.block_size), strict=True)
            for index, block in zip(range(start, block_count), blocks, strict=False):
                yield Block(index, min(count - index * self.block_size, self.block_size), *block)
            start += per_rank * distributed.world_size

    @use_torch_defaults()
    def prepare_chain(self, count: int) -> ChainSetup:
        """Set up one chain for all `count` samples, which makes them this sampler's block."""
        self._validate_count(count)
        self.block_size = count
        _, setup = self.run_chain(self.create_generators(range(1)))
        if not isinstance(setup, ChainSetup):
            raise PartitaError("`steps` must be at least 1 for a chain; got 0.")
        return setup

    def create_generators(self, block_indices: range) -> list[Generator]:
        device = self.denoiser.device
        return [rng.create_generator(self.seed, "sample", i, device=device) for i in block_indices]

    def run_chain(
        self,
        generators: Sequence[Generator],
        observations: Observations | None = None,
        first_block_index: int = 0,
    ) -> tuple[Assignment, Iterable[Step]]:
        """Start a reverse chain with one block of samples for each of `generators`.

        Returns:
            What the chain is conditioned on, and its steps.
        """
        denoiser, process = self.denoiser, self.denoiser.process
        select = denoiser.gaussians.create_cached_selector()
        conditioning = None
        if observations is None:
            assignment = self.sample_assignment(generators, first_block_index)
        else:
            conditioning = Conditioning(denoiser, observations, select)
            assignment = conditioning.sample_assignment(generators)
        cluster, classes, tokens = assignment

        batch = select(cluster)
        noise = self._initial.select_noise(first_block_index * self.block_size, len(cluster))
        observation = self._sample_gaussians(batch, conditioning, generators, noise)
        if not self.step_count:
            x = process.data(observation)
            return assignment, iter([Step(x, x, cluster)])
        if self.recipe.starts_from_gaussians:
            state = process.state_of(observation, self.times[0])
        elif noise is not None:
            state = noise
        else:  # the observation is unused, but the samples of a seed depend on its random values
            state = process.prior(process.data(batch.mean), self.times[0], generators)

        predictor: Predictor = partial(
            denoiser,
            condition=Condition(classes, tokens=tokens),
            select_gaussians=select,
            student=denoiser.student if self._spec.uses_student else None,
        )
        if self.options.guidance != 1:
            predictor = add_guidance(predictor, denoiser, self.options.guidance, tokens)
        if conditioning is not None:
            predictor = conditioning.wrap_predictor(predictor)
        kernel = self._spec.build_kernel(denoiser, self.step_count, select)
        kernel = self.recipe.configure_kernel(denoiser.config, kernel)
        decode = partial(self._decode_chain_result, assignment, generators)
        return assignment, ChainSetup(
            predictor, kernel, state, cluster, self.times, self._merge, generators, process, decode
        )

    def sample_assignment(
        self, generators: Sequence[Generator], first_block_index: int = 0
    ) -> Assignment:
        """Sample the clusters, and the classes too if the user or the network needs them first."""
        denoiser, count = self.denoiser, self.block_size * len(generators)
        classes = None
        if self.classes.is_requested:
            indices = self.classes.assign_requested(first_block_index * self.block_size, count)
            classes = torch.tensor(indices, device=denoiser.device)
        is_conditional = denoiser.config.architecture.is_conditional
        clusters = self._initial.select_clusters(first_block_index * self.block_size, count)
        return denoiser.prior.sample(count, classes, is_conditional, generators, clusters)

    @use_torch_defaults()
    def _sample_batch(
        self, block_indices: range, get_observations: Callable[[int], Observations] | None
    ) -> tuple[Tensor, Tensor]:
        denoiser, generators = self.denoiser, self.create_generators(block_indices)
        observations = None
        if get_observations is not None:
            blocks = [get_observations(index) for index in block_indices]
            observations = concatenate_observations(blocks, denoiser.device)
            uncorrected = denoiser.invert_corrections(observations.values)
            observations = observations._replace(values=uncorrected)
        assignment, steps = self.run_chain(generators, observations, block_indices.start)
        (last,) = deque(steps, maxlen=1)
        return self._finish_samples(assignment._replace(cluster=last.cluster), generators, last.x)

    def _finish_samples(
        self, assignment: Assignment, generators: Sequence[Generator], x: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return what the codec decodes for a chain's result `x`, and the class indices."""
        classes = assignment.classes
        if classes is None:
            classes = self.denoiser.prior.sample_classes(assignment.cluster, generators)
        return assignment.append_tokens(self.denoiser.correct_samples(x)), classes

    @use_torch_defaults()
    def _decode_chain_result(
        self, assignment: Assignment, generators: Sequence[Generator], x: Tensor
    ) -> Samples:
        config = self.denoiser.config
        x, classes = self._finish_samples(assignment, generators, x.detach().float())
        labels = self.classes.get_names(classes.cpu())
        raw = RawData(config.codec.decode(x, labels), config.input_format, labels)
        return raw.restore_input_format()

    def _choose_block_count(self, start: int, remaining_count: int, has_observations: bool) -> int:
        """Choose the number of blocks in the batch that follows the first `start` of them."""
        if self.denoiser.device.type != "cpu":
            return min(_BLOCKS_PER_ACCELERATOR_BATCH, remaining_count)
        space = self.denoiser.config.space
        # The order in which the prior conditions on tokens depends on every row of a batch.
        if space.modality != "table" or (has_observations and space.vocabulary is not None):
            return 1
        if self.options.is_completion:
            return min(_BLOCKS_PER_TABLE_BATCH, remaining_count)
        # Rounding errors depend on the batch, so the batch must not depend on the sample count.
        is_batched = start >= _SINGLE_BLOCK_COUNT and space.value_count <= _MAX_BATCHED_VALUE_COUNT
        return _BLOCKS_PER_TABLE_BATCH if is_batched else 1

    def _validate_count(self, count: int) -> None:
        require_type("n", count, Integral, "an integer")
        if count < 1:
            raise PartitaError(f"The number of samples, `n`, must be at least 1; got {count}.")
        self._initial.validate_count(count)
        if self.classes.is_requested:
            self._initial.validate_classes(self.classes.cycle, count)

    def _sample_gaussians(
        self,
        batch: GaussianBatch,
        conditioning: Conditioning | None,
        generators: Sequence[Generator],
        noise: Tensor | None,
    ) -> Tensor:
        """Sample the observation at the first time, or a clean signal if there are no steps."""
        zero = batch.mean.new_zeros(())
        sigma = self.denoiser.process.level(self.times[0]) if self.step_count else zero
        if noise is not None:
            return batch.transform_noise(sigma, noise)
        if conditioning is None:
            return batch.sample(sigma, generators)
        signal = conditioning.project(batch.sample(zero, generators), batch.cluster)
        return signal + sigma * rng.sample_normal(signal, generators)

    def _resolve_step_count(self) -> int:
        config, options = self.denoiser.config, self.options
        if options.steps is None:
            spec = None if options.sampler is None else get_sampler(options.sampler, config)
            if spec is not None and spec.step_count is not None:
                return spec.step_count
            return self.recipe.get_default_step_count(config, options)
        min_steps = 0 if self.recipe.starts_from_gaussians else 1
        if not min_steps <= options.steps <= _MAX_STEPS:
            raise PartitaError(
                f"`steps` must be in [{min_steps}, {_MAX_STEPS}]; got {options.steps}."
            )
        for name in ("sampler", "merge", "guidance") if options.steps == 0 else ():
            if (value := getattr(options, name)) != getattr(SamplingOptions, name):
                raise PartitaError(
                    f"The option `{name}={value}` applies only to 1 or more steps; got steps=0."
                )
        return options.steps

    def _resolve_seed(self) -> int:
        seed = self.options.seed
        if seed is None:  # every rank uses rank 0's
            return int.from_bytes(self.distributed.broadcast_bytes(secrets.token_bytes(4)))
        return convert_seed(seed)
