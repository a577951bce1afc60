"""Training counts subjects, and duplicates once. Images that are copies are one subject."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

import partita
from conftest import make_bars, make_soils, make_squares, quick_fit
from partita import PartitaError
from partita.cli.previews import PreviewWriter
from partita.clusters.covariances import select_holdout
from partita.clusters.partition import group_indices, merge_small_clusters
from partita.data.dataset import Dataset
from partita.data.images.duplicates import group_duplicates
from partita.data.reading import read_data
from partita.denoiser.config import Holdout
from partita.settings import Settings
from partita.training.partitioning import assign_clusters, merge_rare_classes
from partita.training.splitting import split_holdout

# Each sample's subject, cluster and variant. A subject's samples of one variant are duplicates.
SAMPLES = st.lists(
    st.tuples(st.integers(0, 30), st.integers(0, 3), st.integers(0, 2)), min_size=2, max_size=120
).map(lambda rows: [column.unique(return_inverse=True)[1] for column in torch.tensor(rows).T])


def make_dataset(subjects, labels=None, values=None):
    """Images of one pixel, each of which is distinct."""
    count = len(subjects)
    values = np.arange(count) if values is None else values
    images = np.asarray(values, np.float32).reshape(count, 1, 1, 1)
    dataset = Dataset.from_raw(read_data(images, Settings(), labels), Settings())
    return replace(dataset, subjects=torch.as_tensor(subjects), duplicates=torch.arange(count))


def make_textures(count, seed=0):
    """Smooth colour images, (N, 32, 32, 3)."""
    tiles = np.random.default_rng(seed).integers(0, 256, (count, 6, 6, 3), np.uint8)
    return np.stack([Image.fromarray(tile).resize((32, 32)) for tile in tiles])


def compress_image(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=75)
    return np.asarray(Image.open(buffer))


def resample_image(pixels):
    return np.asarray(Image.fromarray(pixels).resize((20, 20)).resize((32, 32)))


@given(SAMPLES, st.sampled_from([0, 0.1, 0.5, 0.9]), st.integers(0, 9))
def test_split_holdout_separates_subjects_and_drops_duplicates(samples, fraction, seed):
    subjects, clusters, variants = samples
    dataset = replace(make_dataset(subjects), duplicates=3 * subjects + variants)
    train, holdout = split_holdout(dataset, clusters, Holdout(fraction, None), seed)
    assert not torch.isin(subjects[train], subjects[holdout]).any()
    assert torch.equal(clusters[train].unique(), clusters.unique())
    keys = 4 * dataset.duplicates + clusters
    assert torch.equal(keys[torch.cat([train, holdout])].sort().values, keys.unique())


def test_split_holdout_limits_subject_count_and_lists_each_subject_first():
    dataset = make_dataset(torch.arange(40).repeat_interleave(5))
    train, holdout = split_holdout(dataset, torch.zeros(200).long(), Holdout(0.5, 10), 0)
    assert (len(train), len(holdout)) == (150, 50)
    assert len(dataset.subjects[train[:30]].unique()) == 30


@given(SAMPLES)
def test_shrinkage_holdout_separates_subjects(samples):
    subjects, clusters, _ = samples
    members = [subjects[indices] for indices in group_indices(clusters)]
    masks = select_holdout(members)
    subjects, is_held_out = torch.cat(members), torch.cat(masks)
    assert not torch.isin(subjects[is_held_out], subjects[~is_held_out]).any()
    assert not any(mask.all() for mask in masks)


def test_shrinkage_holdout_takes_every_fourth_subject():
    subjects = torch.arange(8).repeat(2)
    assert subjects[select_holdout([subjects])[0]].tolist() == [3, 7, 3, 7]


@given(SAMPLES, st.integers(1, 12))
def test_merge_small_clusters_counts_shared_subjects_once(samples, min_size):
    subjects, clusters, variants = samples
    merged = merge_small_clusters(variants[:, None].float(), clusters, min_size, subjects=subjects)
    sizes = [len(subjects[indices].unique()) for indices in group_indices(merged)]
    assert min(sizes) >= min(min_size, len(subjects.unique()))


@pytest.mark.parametrize(("subject_count", "cluster_count"), [(600, 4), (300, 2), (20, 1)])
def test_automatic_cluster_count_follows_subjects(subject_count, cluster_count):
    dataset = make_dataset(torch.arange(600) % subject_count)
    assert len(assign_clusters(dataset, Settings()).unique()) == cluster_count


def test_merged_class_takes_name_of_most_subjects():
    labels = ["frequent visitor"] * 30 + ["shared"] * 9 + ["other"] * 10
    subjects = [0] * 30 + list(range(1, 20))
    values = [0] * 30 + [1] * 9 + [9] * 10
    dataset = merge_rare_classes(make_dataset(subjects, labels, values), Settings())
    assert [dataset.classes[i] for i in dataset.labels] == ["shared"] * 39 + ["other"] * 10


def test_class_of_only_rare_names_is_merged_again():
    labels = [*"aaaabbbbcccc", *"x" * 10, *"y" * 10]
    values = [0] * 12 + [9] * 10 + [5] * 10
    dataset = merge_rare_classes(make_dataset(range(32), labels, values), Settings())
    assert [dataset.classes[i] for i in dataset.labels] == [*"y" * 12, *"x" * 10, *"y" * 10]


@pytest.mark.parametrize("shared_count", [0, 30])
def test_run_directory_has_no_rare_class_name(shared_count, tmp_path):
    names = ["shared"] * shared_count + [f"canary{i // 3}" for i in range(60 - shared_count)]
    table = make_soils(60).assign(kind=names)
    model = quick_fit(table, label="kind", out=tmp_path / "run")
    assert model.classes == (["shared"] if shared_count else [])
    assert model.sample(5, seed=0)["kind"].dropna().tolist() == model.classes * 5
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(b"canary" in path.read_bytes() for path in files)


@pytest.mark.parametrize(("count", "seed"), [(2, 0), (16, 1), (16, 2), (300, 3)])
def test_group_duplicates_finds_exact_compressed_and_resized_copies(count, seed):
    images = make_textures(count, seed)
    copies = [[*map(edit, images)] for edit in (np.copy, compress_image, resample_image)]
    groups = group_duplicates(np.concatenate([images, *copies]))
    assert groups.tolist() == [*range(count)] * 4


@pytest.mark.parametrize("shape", [(2, 2, 1), (8, 8, 3), (32, 32, 1), (16, 9, 12)])
@pytest.mark.parametrize("count", [12, 200])
def test_group_duplicates_separates_images_with_one_layout(shape, count):
    assert group_duplicates(make_bars(count, shape)[0]).tolist() == [*range(count)]


def test_group_duplicates_separates_simple_images():
    assert group_duplicates(make_squares(500)[..., None]).max() + 1 == 36
    digits = load_digits().images[..., None]
    assert group_duplicates(digits).max() > 0.99 * len(digits)


def test_fit_gives_same_model_with_repeated_images():
    images = make_bars(16)[0]
    repeated = np.concatenate([images, images, images[[0] * 20]])
    assert "duplicate images, which count once: 36" in partita.inspect(repeated)["description"]
    expected, actual = (quick_fit(data).sample(4, seed=0) for data in (images, repeated))
    np.testing.assert_array_equal(actual, expected)


def test_cluster_of_one_repeated_image_is_merged():
    images = make_bars(21)[0][[*range(20), *[20] * 30]]
    model = quick_fit(images, assignment=[0] * 20 + [1] * 30)
    assert model.denoiser.config.cluster_count == 1


def test_fit_rejects_too_few_distinct_images():
    with pytest.raises(PartitaError, match="40 samples of 4 distinct subjects"):
        quick_fit(make_bars(4)[0].repeat(10, 0))


@pytest.mark.parametrize(
    ("losses", "expected"), [([2, 1, 3], [100, 200]), ([None] * 3, [100, 200, 300])]
)
def test_previews_after_best_update_are_deleted(losses, expected, tmp_path):
    (tmp_path / "previews").mkdir()
    with (tmp_path / "log.jsonl").open("w") as log:
        print(json.dumps({"stage": "prior", "update": 20, "held_out": 0}), file=log)
        for update, loss in zip((100, 200, 300), losses, strict=True):
            print(json.dumps({"stage": "denoiser", "update": update, "held_out": loss}), file=log)
            (tmp_path / "previews" / f"{update:07d}.png").touch()
    PreviewWriter(tmp_path).delete_overfitted_previews()
    assert sorted(int(path.stem) for path in (tmp_path / "previews").iterdir()) == expected


def test_train_command_deletes_late_previews(run, tmp_path, monkeypatch):
    def write_preview(self, model, status):
        (tmp_path / "run/previews").mkdir(exist_ok=True)
        (tmp_path / "run/previews/0009999.png").touch()

    monkeypatch.setattr(PreviewWriter, "write_figures_if_due", write_preview)
    monkeypatch.setattr(PreviewWriter, "write_figures", lambda *_: None)
    np.save("rows.npy", np.random.default_rng(0).normal(size=(20, 2)))
    assert "Saved the model" in run("train rows.npy --out run --updates 1")
    assert list((tmp_path / "run/previews").iterdir()) == []
