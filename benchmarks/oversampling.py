"""`PartitaOversampler` beside SMOTE and no resampling, on imbalanced subsets of tables.

python benchmarks/oversampling.py adult/train.csv=income magic/train.csv=class
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from imblearn.over_sampling import SMOTE, SMOTENC
from scipy.stats import sem
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from common import describe_hardware, format_estimate, print_table
from partita import PartitaOversampler

MAJORITY_COUNT = 1900
MINORITY_COUNT = 100
TEST_COUNT = 4000
CLASSIFIERS = {
    "logistic": lambda: LogisticRegression(max_iter=1000),
    "trees": lambda: HistGradientBoostingClassifier(random_state=0),
}


def score_replicate(table: pd.DataFrame, target: str, seed: int, updates: int) -> Iterator[dict]:
    """Train on one random imbalanced subset, and test on other rows at their natural balance."""
    table = table.sample(frac=1, random_state=seed)
    features = table.drop(columns=target)
    features = features.fillna(dict.fromkeys(features.select_dtypes(exclude="number"), "missing"))
    is_minority = (table[target] == table[target].value_counts().idxmin()).to_numpy()
    train = np.r_[
        np.flatnonzero(~is_minority)[:MAJORITY_COUNT], np.flatnonzero(is_minority)[:MINORITY_COUNT]
    ]
    test = np.setdiff1d(np.arange(len(table)), train)[-TEST_COUNT:]
    rows, labels = features.iloc[train], is_minority[train]

    categories = rows.select_dtypes(exclude="number").columns.tolist()
    smote = SMOTENC(categories, random_state=seed) if categories else SMOTE(random_state=seed)
    oversampler = PartitaOversampler(updates=updates, random_state=seed)
    for method, sampler in (("none", None), ("SMOTE", smote), ("partita", oversampler)):
        resampled, classes = sampler.fit_resample(rows, labels) if sampler else (rows, labels)
        numbers = make_pipeline(SimpleImputer(), StandardScaler())
        encoder = make_column_transformer(
            (numbers, make_column_selector(dtype_include="number")),
            (OneHotEncoder(handle_unknown="ignore", sparse_output=False), categories),
        ).fit(rows)
        for name, create_classifier in CLASSIFIERS.items():
            classifier = create_classifier().fit(encoder.transform(resampled), classes)
            scores = classifier.predict_proba(encoder.transform(features.iloc[test]))[:, 1]
            yield {
                "classifier": name,
                "method": method,
                "seed": seed,
                "average precision": average_precision_score(is_minority[test], scores),
                "balanced accuracy": balanced_accuracy_score(is_minority[test], scores > 0.5),
            }


def summarize_scores(scores: pd.DataFrame, metric: str) -> Iterator[list[str]]:
    """The differences are paired by subset, which removes the noise that the methods share."""
    for (table, classifier), group in scores.groupby(["table", "classifier"], sort=False):
        values = group.pivot(index="seed", columns="method", values=metric)
        columns = [values["none"], *(values[m] - values["none"] for m in ("SMOTE", "partita"))]
        yield [table, classifier, *(format_estimate(c.mean(), sem(c), 3) for c in columns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", metavar="CSV=TARGET")
    parser.add_argument("--replicates", type=int, default=4)
    parser.add_argument("--updates", type=int, default=100)
    arguments = parser.parse_args()
    records = []
    for path, target in (text.rsplit("=", 1) for text in arguments.tables):
        table = pd.read_csv(path)
        for seed in range(arguments.replicates):
            replicate = score_replicate(table, target, seed, arguments.updates)
            records += [{"table": Path(path).parent.name, **record} for record in replicate]
    print(f"{describe_hardware()}; {time.process_time():.0f} s of CPU")
    for metric in ("average precision", "balanced accuracy"):
        header = [f"Table ({metric})", "Classifier", "None", "SMOTE − none", "partita − none"]
        print_table(header, summarize_scores(pd.DataFrame(records), metric))


if __name__ == "__main__":
    main()
