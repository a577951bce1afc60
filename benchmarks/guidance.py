"""Measure class accuracy, KID and recall against the guidance scale.

python benchmarks/guidance.py MODEL TEST.npz

The classifier is a logistic regression on the features of the test images.
"""

import argparse
from collections.abc import Iterator

import numpy as np
from sklearn.model_selection import cross_val_score

import partita
from common import format_estimate, format_proportion, print_table
from image_scores import REFERENCE_IMAGE_COUNT, compute_features, create_classifier
from partita.evaluation.distances import compute_cubic_kernel, compute_mmd, compute_support_fraction


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "test"):
        parser.add_argument(name)
    parser.add_argument("-n", type=int, default=1000)
    parser.add_argument("--scales", type=float, nargs="+", default=[0, 1, 1.5, 2, 3, 5])
    arguments = parser.parse_args()
    model, test = partita.load(arguments.model), np.load(arguments.test)
    real = compute_features(test["images"][:REFERENCE_IMAGE_COUNT])
    real_labels = test["labels"][:REFERENCE_IMAGE_COUNT]
    classifier = create_classifier()
    print(f"Accuracy on real images: {cross_val_score(classifier, real, real_labels).mean():.3f}")
    classifier.fit(real, real_labels)
    labels = np.resize(model.classes, arguments.n)

    def generate_rows() -> Iterator[list[object]]:
        for scale in arguments.scales:
            images = model.sample(arguments.n, label=model.classes, guidance=scale, seed=0)
            features = compute_features(images)
            accuracy = format_proportion(classifier.score(features, labels), len(labels))
            kid = compute_mmd(features, real, compute_cubic_kernel)
            recall = compute_support_fraction(real, features)
            yield [scale, accuracy, format_estimate(*kid), f"{recall:.2f}"]

    print_table(["Guidance", "Class accuracy", "KID", "Recall"], generate_rows())


if __name__ == "__main__":
    main()
