"""Cross-validate a classifier of unequal classes, with and without generated rows.

python examples/oversampling.py patients.csv diagnosis

The other columns must be numbers. imbalanced-learn's pipeline resamples only the training folds,
so no test row influences the model that generates rows. Install it with
`pip install --no-deps imbalanced-learn sklearn-compat`, which leaves scikit-learn as it is.
"""

import argparse

import pandas as pd
from imblearn.pipeline import make_pipeline
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import StandardScaler

from partita import PartitaOversampler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table_path")
parser.add_argument("label", help="the column of classes")
parser.add_argument("--folds", type=int, default=5)
parser.add_argument("--updates", type=int, default=300)
arguments = parser.parse_args()

features = pd.read_csv(arguments.table_path)
labels = features.pop(arguments.label)
oversampler = PartitaOversampler(updates=arguments.updates, random_state=0)

scores = {}
for name, sampler in (("plain", "passthrough"), ("oversampled", oversampler)):
    pipeline = make_pipeline(sampler, StandardScaler(), LogisticRegression())
    scores[name] = cross_val_score(
        pipeline, features, labels, cv=arguments.folds, scoring="balanced_accuracy"
    )
    print(f"{name}: balanced accuracy {scores[name].mean():.3f} ± {scores[name].std():.3f}")
