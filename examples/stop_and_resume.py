"""Train on a directory of images. Interrupt it with Ctrl-C, and run it again to resume.

python examples/stop_and_resume.py scans/ runs/scans samples.npy
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import partita

parser = argparse.ArgumentParser(description=__doc__)
for name in ("image_directory", "run_directory", "output_path"):
    parser.add_argument(name, type=Path)
parser.add_argument("--updates", type=int, default=4000)
arguments = parser.parse_args()

try:
    model = partita.fit(
        arguments.image_directory,
        out=arguments.run_directory,
        resume=True,
        updates=arguments.updates,
    )
except partita.Interrupted:
    sys.exit("Interrupted. Run the same command to resume.")

images = model.sample(64, seed=0)  # (64, H, W, C), in the files' dtype; C is 1 for greyscale
with arguments.output_path.open("xb") as file:
    np.save(file, images)
