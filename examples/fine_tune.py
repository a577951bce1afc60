"""Fine-tune a checkpoint on a directory of images, distill it, and sample in two network calls.

python examples/fine_tune.py google/ddpm-cifar10-32 photos/ runs/photos samples.npy
"""

import argparse
from pathlib import Path

import numpy as np

import partita

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint")
for name in ("image_directory", "run_directory", "output_path"):
    parser.add_argument(name, type=Path)
parser.add_argument("--updates", type=int, default=500)
arguments = parser.parse_args()

options = {"updates": arguments.updates, "resume": True}
teacher = partita.fit(
    arguments.image_directory,
    pretrained=arguments.checkpoint,
    out=arguments.run_directory / "fine-tuned",
    **options,
)
model = partita.distill(teacher, out=arguments.run_directory / "distilled", **options)

with arguments.output_path.open("xb") as file:
    np.save(file, model.sample(64, steps=2, seed=0))
