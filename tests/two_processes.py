"""What each of two launched processes does for `test_runs.py`, and what it reports."""

import json
import os
import signal
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import partita
from conftest import make_bars, make_soils, quick_fit
from partita.cli.app import app
from partita.evaluation import extractors
from partita.evaluation.features import FeatureNetwork
from partita.runtime.distributed import join_process_group
from partita.training import trainer
from partita.training.batches import BatchSource
from partita.training.stages import validated

rank, soils, report = int(os.environ["RANK"]), make_soils(300), {}
sample_batch, update_ema = BatchSource.sample_batch, validated.update_ema


def record_rows(source, denoiser, stream, *arguments, **options):
    batch = sample_batch(source, denoiser, stream, *arguments, **options)
    if stream == "denoiser":  # the charge and the sand tell rows apart
        rows = denoiser.config.codec.decode(torch.cat([batch.x, batch.condition.tokens], 1))
        report.setdefault("rows", (rows["charge"] + 1000 * rows["sand"]).tolist())
    return batch


def record_weights(averaged, working, update, decay):
    update_ema(averaged, working, update, decay)
    sums = [[float(weight.detach().sum()) for weight in tensors] for tensors in (averaged, working)]
    report.update(average=sums[0], working=sums[1], last_update=update)


with (
    patch.object(BatchSource, "sample_batch", record_rows),
    patch.object(validated, "update_ema", record_weights),
    patch.object(trainer, "assign_clusters", wraps=trainer.assign_clusters) as clustering,
    patch.object(os, "fsync") as writing,
):
    quick_fit(soils, label="kind", out="model")
    quick_fit(soils, label="kind", updates=None, minutes=0.01)
    app(["sample", "model", "-n5000", "--seed=3", "--out=samples.csv"], standalone_mode=False)
report.update(clusterings=clustering.call_count, writes=writing.call_count)

teacher = quick_fit(make_bars(20, (4, 4, 3))[0], updates=1)
student = partita.distill(teacher, updates=2, quiet=True).denoiser.student
report["student"] = [float(parameter.sum()) for parameter in student.parameters()]

with join_process_group() as distributed, patch.object(extractors, "load_vision_model") as loading:
    loading.return_value.side_effect = lambda rgb: rgb.flatten(1)[:, :1] * 4
    images = np.arange(5).reshape(5, 1, 1, 1)
    vectors = FeatureNetwork("any", distributed).embed_images(images, np.arange(5), (0, 4))
    report["embedded"] = [len(loading.return_value.call_args.args[0]), vectors.flatten().tolist()]
Path(f"report{rank}.json").write_text(json.dumps(report))
torch.distributed.barrier()


def kill_at_fifth_update(averaged, working, update, decay):
    if (rank, update) == (1, 5):
        os.kill(os.getpid(), signal.SIGKILL)


# The launcher terminates rank 0 once rank 1 has died, which could precede its error message.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
with patch.object(validated, "update_ema", kill_at_fifth_update):
    quick_fit(soils, label="kind", out="killed", updates=50)
