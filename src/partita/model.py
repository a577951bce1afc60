"""A trained model: the one entry point for users, the command, integrations and evaluation."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Unpack

import msgspec
import pandas as pd
import safetensors.torch
import torch
from numpy.typing import ArrayLike

from partita.data.classes import ClassName
from partita.data.codec import SavedCodec
from partita.data.raw import Data, PathLike, Samples, concatenate_batches
from partita.data.space import Modality
from partita.data.tables.fixed_cells import FixedValue
from partita.denoiser import hub
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.storage import (
    WEIGHTS_FILE,
    decode_model,
    encode_tensors,
    load_denoiser,
    save_denoiser,
)
from partita.errors import PartitaError
from partita.nets.custom import CustomModule
from partita.recipes import get_recipe
from partita.runtime.arguments import Seed, require_type
from partita.runtime.distributed import SINGLE_PROCESS, DistributedContext
from partita.runtime.files import expand_path, lock_directory
from partita.runtime.hardware import select_device
from partita.runtime.rng import derive_seed
from partita.runtime.torch_state import use_torch_defaults
from partita.sampling.base import DataSampler
from partita.sampling.chain_setup import ChainSetup
from partita.sampling.classes import ClassLabels, resolve_sample_count
from partita.sampling.images import ImageSampler
from partita.sampling.options import SamplingKeywords, SamplingOptions
from partita.sampling.registry import list_samplers
from partita.sampling.sampler import Sampler
from partita.sampling.tables import TableSampler
from partita.sampling.tracing import ChainTrace, trace_chains
from partita.sampling.uncertainty import sample_denoiser
from partita.settings import Settings

__all__ = ["ChainTrace", "DataSampler", "Model", "Planted", "is_model_directory", "load"]

_DATA_SAMPLERS: dict[Modality, type[DataSampler]] = {"table": TableSampler, "image": ImageSampler}


class Planted(NamedTuple):
    """Rows with a planted effect, and a table of the fold by which each part changed."""

    samples: Samples
    truth: pd.DataFrame


class Model:
    """The result of `partita.fit`, `partita.adopt` or `partita.load`."""

    def __init__(self, denoiser: Denoiser) -> None:
        self.denoiser = denoiser
        self._recipe = get_recipe(denoiser.config.recipe)

    @property
    def settings(self) -> Settings:
        """The settings that it was trained with, including those chosen automatically."""
        return self.denoiser.config.to_settings()

    @property
    def classes(self) -> list[ClassName]:
        """The class names, which are empty if the data had no labels."""
        return self.denoiser.config.classes

    @property
    def samplers(self) -> list[str]:
        """The values that `sampler` may have."""
        return list_samplers(self.denoiser.config)

    @property
    def default_steps(self) -> int:
        """The value of `steps` that `sample` uses by default."""
        return self._recipe.get_default_step_count(self.denoiser.config, SamplingOptions())

    @property
    def cluster_count(self) -> int:
        """The number of clusters. `cluster` is an index below it."""
        return self.denoiser.config.cluster_count

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape of one encoded sample, and so of its `noise`: (D,) or (C, H, W)."""
        return self.codec.space.shape

    @property
    def network(self) -> torch.nn.Module | None:
        """The trained copy of the module that was passed as `network`, if one was."""
        return self.denoiser.custom_module

    @property
    def codec(self) -> SavedCodec:
        """The conversion between the data and the tensors that are modelled."""
        return self.denoiser.config.codec

    @property
    def device(self) -> torch.device:
        return self.denoiser.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the network computes. Its weights are always float32."""
        return torch.bfloat16 if self.denoiser.uses_autocast else torch.float32

    @use_torch_defaults()
    def sample(
        self,
        n: int | Mapping[Any, int] | None = None,
        *,
        top_up_to: int | None = None,
        steps: int | None = None,
        sampler: str | None = None,
        merge: str = "fixed",
        label: ClassName | Sequence[ClassName] | None = None,
        seed: Seed | None = None,
        guidance: float = 1.0,
        fix: Mapping[str, FixedValue] | None = None,
        depth: ArrayLike | None = None,
        noise: ArrayLike | None = None,
        cluster: ArrayLike | None = None,
        return_labels: bool = False,
    ) -> Any:
        """Generate samples of the same type as the training data, and in its units.

        Args:
            n: The number of samples; or that of each class, as in `{"sandy": 10, "heavy": 90}`.
            top_up_to: Instead of `n`, generate only as many samples as bring each class of the
                training data, or each in `label`, up to this count.
            steps: The number of denoiser calls. 0 samples the clusters' Gaussians alone.
            sampler: The reverse kernel or ODE solver: one of `samplers`.
            merge: `fixed` keeps each sample in one cluster, and `label` resamples it at each step.
            label: The class of the samples; or several, which are assigned cyclically.
            seed: The same seed gives the same samples. Without one, every call gives new ones.
                A NumPy or torch generator supplies a seed, and advances.
            guidance: The weight of classifier-free guidance. 1 is none.
            fix: For some columns of a table, a value, a range `(low, high)`, or `None` for a
                missing cell. The others are sampled given them.
            depth: The sum of each row of counts: one for all, or one for each, (n,). By default
                it varies as in the data.
            noise: The standard normal noise from which the chain starts, (n, *`noise_shape`).
            cluster: The initial cluster index; or several, which are assigned cyclically.
            return_labels: Return a pair of the samples and a NumPy array of their classes, (n,).
        """
        if return_labels and not self.classes:
            raise PartitaError(
                "`return_labels` requires a model with classes, and this one was trained without "
                "labels."
            )
        count, label = self.resolve_sample_count(n, top_up_to, label)
        data_sampler = self.create_sampler(
            steps=steps,
            sampler=sampler,
            merge=merge,
            label=label,
            seed=seed,
            guidance=guidance,
            fix=fix,
            depth=depth,
            noise=noise,
            cluster=cluster,
        )
        raw = concatenate_batches(data_sampler.generate_batches(count))
        samples = raw.restore_input_format()
        return (samples, raw.labels) if return_labels else samples

    def prepare_chain(
        self,
        n: int,
        *,
        noise: ArrayLike | None = None,
        cluster: ArrayLike | None = None,
        **options: Unpack[SamplingKeywords],
    ) -> ChainSetup:
        """Return the arguments of `reverse_chain` for one batch of `n` samples, and its decoder.

        Args:
            n, noise, cluster, options: As in `sample`.
        """
        sampler = self.create_sampler(noise=noise, cluster=cluster, **options).sampler
        return sampler.prepare_chain(n)

    @use_torch_defaults()
    def plant(
        self,
        n: int,
        folds: Mapping[str, float],
        *,
        within: ClassName | None = None,
        fix: Mapping[str, FixedValue] | None = None,
        depth: ArrayLike | None = None,
        **options: Unpack[SamplingKeywords],
    ) -> Planted:
        """Generate rows of a table, in one group of which some parts are multiplied.

        Args:
            n: The number of rows.
            folds: The factor for each part of a composition, by column name. 0 removes the part.
            within: The class that gets the effect. By default every other row does, and a new
                column says which.
            fix, depth, options: As in `sample`.
        """
        if not folds:
            raise PartitaError("`folds` must name at least one part, as in {'clay': 2}; got none.")
        sampler = self.create_sampler(fix=fix, depth=depth, plant=folds, plant_in=within, **options)
        samples = concatenate_batches(sampler.generate_batches(n)).restore_input_format()
        truth = sampler.compute_planted_truth()
        assert truth is not None
        return Planted(samples, truth)

    @use_torch_defaults()
    def complete(
        self,
        data: Data,
        mask: ArrayLike | None = None,
        *,
        draws: int | None = None,
        columns: Sequence[str] | None = None,
        estimate: bool = False,
        metadata: PathLike | None = None,
        **options: Unpack[SamplingKeywords],
    ) -> Any:
        """Sample a table's missing cells, or the masked pixels of images, given the rest.

        Args:
            data: A path or several, a DataFrame, an array or a tensor.
            mask: For images, true where pixels are replaced, (H, W) or (N, H, W).
            draws: Return a list of this many completions, for multiple imputation.
            columns: The only columns of a table to fill in.
            estimate: Return one table of means and modes; with `draws`, those of that many draws.
            metadata: A table of the rows' covariates and labels, which is joined by sample ID.
            options: As in `sample`.
        """
        results = []
        for sampler in self.create_completers(
            draws, columns, estimate, metadata=metadata, **options
        ):
            completed = sampler.complete(data, mask).restore_input_format()
            if isinstance(data, pd.DataFrame) and isinstance(completed, pd.DataFrame):
                completed.index = data.index
            results.append(completed)
        return results[0] if draws is None or estimate else results

    def create_completers(
        self, draws: int | None, columns: Sequence[str] | None, estimate: bool, **options: Any
    ) -> list[DataSampler]:
        """Return a sampler for each result of `complete`. See `create_sampler` for `options`."""
        if draws is not None and not (isinstance(draws, Integral) and draws >= 1):
            raise PartitaError(f"`draws` must be an integer of at least 1; got {draws!r}.")
        if (columns is not None or estimate) and self.codec.space.modality != "table":
            raise PartitaError("`columns` and `estimate` apply only to tables; got images.")
        options |= {
            "is_completion": True,
            "columns": [columns] if isinstance(columns, str) else columns,
            "averaged_draw_count": draws if estimate else 1,
        }
        sampler = self.create_sampler(**options)
        if draws is None or estimate:
            return [sampler]
        seeds = [derive_seed(sampler.sampler.seed, "draw", index) for index in range(draws)]
        models = [Model(sample_denoiser(self.denoiser, seed)) for seed in seeds]
        return [
            model.create_sampler(**{**options, "seed": seed})
            for model, seed in zip(models, seeds, strict=True)
        ]

    def resolve_sample_count(
        self, n: int | Mapping[Any, int] | None, top_up_to: int | None, label: ClassLabels
    ) -> tuple[int, ClassLabels]:
        """Convert these arguments of `sample` to the number of samples and their `label`."""
        return resolve_sample_count(self.denoiser, n, top_up_to, label)

    def create_sampler(
        self, distributed: DistributedContext = SINGLE_PROCESS, **options: Any
    ) -> DataSampler:
        """Validate `options`, and return a sampler that generates one batch at a time.

        Args:
            distributed: Processes that all make the same calls, and share the work.
            options: The fields of `SamplingOptions`.
        """
        resolved = SamplingOptions(**options).move_fixed_label(self.denoiser.config.request.label)
        sampler = Sampler(self.denoiser, self._recipe, resolved, distributed)
        return _DATA_SAMPLERS[self.codec.space.modality](sampler)

    def trace_chains(
        self, min_sample_count: int, max_snapshot_count: int, **options: Unpack[SamplingKeywords]
    ) -> ChainTrace:
        """Record a reverse chain with its estimates, and a forward chain from its samples."""
        sampler = self.create_sampler(**options).sampler
        return trace_chains(sampler, min_sample_count, max_snapshot_count)

    def copy_to(self, device: str | torch.device, dtype: torch.dtype | None = None) -> Model:
        """Return a copy on `device`, whose network computes in `dtype`: float32 or bfloat16."""
        denoiser = self.denoiser.copy_to(select_device(device))
        if dtype is not None:
            denoiser.uses_autocast = dtype == torch.bfloat16
        return Model(denoiser)

    def save(self, folder: PathLike, overwrite: bool = False) -> None:
        """Save to the directory `folder`. An existing model is replaced only with `overwrite`."""
        require_type("folder", folder, str | os.PathLike, "a path")
        directory = expand_path(folder)
        with lock_directory(directory):
            save_denoiser(self.denoiser, directory, overwrite)

    def push(
        self,
        hub_id: str,
        public: bool = False,
        overwrite: bool = False,
        *,
        token: str | bool | None = None,
        commit_message: str | None = None,
        allow_disclosure: bool = False,
    ) -> str:
        """Upload to the Hugging Face Hub, and return the repository's URL.

        Args:
            hub_id: `owner/name`.
            public: The visibility of a new repository, which an existing one must already have.
            overwrite: Replace a model that the repository already contains.
            token, commit_message: As in `huggingface_hub`.
            allow_disclosure: Upload a table model that was trained in format 1 or 2, although it
                may contain values of individual rows.
        """
        return hub.push_denoiser(
            self.denoiser, hub_id, public, overwrite, token, commit_message, allow_disclosure
        )

    def describe(self) -> str:
        """Return a one-line summary."""
        config = self.denoiser.config
        parameter_count = sum(parameter.numel() for parameter in self.denoiser.parameters())
        return (
            f"{config.process.name} noise, {config.cluster_count} clusters, {parameter_count:,} "
            f"weights, {str(self.dtype).removeprefix('torch.')} on {self.device}"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the saved format, so a later release can migrate it."""
        denoiser = self.denoiser
        return {
            "config": msgspec.json.encode(denoiser.config),
            "tensors": encode_tensors(denoiser.state_dict()),
            "module": denoiser.custom_module,
            "device": str(self.device),
            "uses_autocast": denoiser.uses_autocast,
        }

    @use_torch_defaults()
    def __setstate__(self, state: dict[str, Any]) -> None:
        config, tensors = decode_model(state["config"], safetensors.torch.load(state["tensors"]))
        denoiser = Denoiser(config, select_device(state["device"]), state["module"])
        denoiser.load_tensors(tensors)
        denoiser.uses_autocast = state["uses_autocast"]
        Model.__init__(self, denoiser)

    def __repr__(self) -> str:
        return f"<partita.Model: {self.describe()}>"


@use_torch_defaults()
def load(
    source: PathLike,
    device: str | torch.device | None = None,
    *,
    network: CustomModule | None = None,
    **download_options: Any,
) -> Model:
    """Load a saved model.

    Args:
        source: Its directory or hub id.
        device: By default CUDA or MPS if available, else the CPU.
        network: If `fit` was given a module, one like it. Its copy gets the saved weights.
        download_options: For a hub id, keywords of `huggingface_hub.snapshot_download`, such as
            `revision` and `token`.
    """
    require_type("source", source, str | os.PathLike, "a path or a hub id")
    selected_device = select_device(device)
    directory = hub.resolve_directory(source, **download_options)
    return Model(load_denoiser(directory, selected_device, network))


def is_model_directory(path: PathLike) -> bool:
    return (expand_path(path) / WEIGHTS_FILE).is_file()
