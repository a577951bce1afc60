"""The public import path of the diffusers pipeline, which needs the `images` extra."""

from partita.integrations.diffusers_pipeline import PartitaPipeline

__all__ = ["PartitaPipeline"]
