"""Every command and snippet in the manual, in order, on small data and with a minimal budget."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

import partita
from conftest import make_bars, make_counts, make_soils
from partita.cli.app import app
from partita.keywords import FitKeywords
from stand_ins import save_autoencoder, save_checkpoint, save_features, use_local_hub

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(p.read_text())
]


def write_tables():
    make_soils(150).to_csv("soils.csv", index=False)
    (holdout := make_soils(40, seed=1)).to_csv("held-out.csv", index=False)
    holdout.assign(silt=None, clay=None).to_csv("holes.csv", index=False)
    counts = make_counts(80).rename(index="s{}".format)
    counts = counts.rename(columns={"otu2": "Akkermansia", "otu3": "Dialister"})
    counts.to_csv("abundance.csv", index_label="sample")
    diets = counts[[]].assign(diet=["vegan", "mixed"] * 40)
    diets.to_csv("subjects.csv", index_label="sample")


def write_images():
    images, labels = make_bars(24, (8, 8, 3))
    for directory in ("photos", "held-out", "scratched", "faces"):
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            (class_directory := Path(directory, ("cats", "dogs")[label])).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(image).save(class_directory / f"{number}.png")
    Image.fromarray(np.tri(8, dtype=bool)).save("mask.png")
    np.savez("cifar10.npz", images=make_bars(24, (16, 16, 3))[0])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_snippets_run(page, run, tmp_path, monkeypatch):
    write_tables()
    write_images()
    if page.name in ("images.md", "fine-tuning.md"):  # a directory replaces the hub id of its name
        save_checkpoint("google/ddpm-cifar10-32")
    if page.name == "images.md":
        save_autoencoder("stabilityai/sd-vae-ft-mse")
        save_features("facebook/dinov2-small")
    use_local_hub(monkeypatch, tmp_path / "hub")
    monkeypatch.setattr("partita.training.resolver.estimate_flops", lambda _: 1)
    for module in ("fit", "adopt", "distill"):
        monkeypatch.setattr(f"partita.training.{module}.compute_remaining_seconds", lambda *_: 0.01)

    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(text, {})
            continue
        for launcher, line in re.findall(r"^(.* -m |)partita (.*)", text, re.MULTILINE):
            name, *options = words = shlex.split(line, comments=True)
            if launcher:  # these are for days on GPUs, so they are only parsed
                typer.main.get_command(app).commands[name].make_context(name, options)
            else:
                assert not run(" ".join(words)).startswith("Error"), line


def test_reference_lists_every_export():
    reference = (ROOT / "docs/reference.md").read_text()
    assert all(getattr(partita, name) for name in partita.__all__)
    assert [name for name in partita.__all__ if not re.search(rf"`{name}\b", reference)] == []


def test_fit_keywords_list_every_setting():
    assert FitKeywords.__optional_keys__ == set(partita.settings.Settings.__struct_fields__)


def test_reference_lists_every_setting():
    reference = (ROOT / "docs/reference.md").read_text()
    names = partita.settings.Settings.__struct_fields__
    assert [name for name in names if not re.search(rf"`{name}[`.]", reference)] == []
