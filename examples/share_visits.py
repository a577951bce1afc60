"""Make a synthetic table of patients' visits to share, and a report on what it discloses.

python examples/share_visits.py visits.csv patient_id results/

Share synthetic.csv and the model. The report plots real rows, so keep it with the data.
Each synthetic row is one visit of a new patient.
"""

import argparse
from pathlib import Path

import pandas as pd
from sklearn.model_selection import GroupShuffleSplit

import partita

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("visits_path")
parser.add_argument("subject", help="the column that identifies the patient")
parser.add_argument("output_directory", type=Path)
parser.add_argument("--updates", type=int, help="by default, training chooses")
arguments = parser.parse_args()
subject, directory = arguments.subject, arguments.output_directory

# As text, the cells keep their spelling. The baseline of disclosure requires other patients.
visits = pd.read_csv(arguments.visits_path, dtype=str)
splitter = GroupShuffleSplit(test_size=0.25, random_state=0)
train, holdout = (
    visits.iloc[rows] for rows in next(splitter.split(visits, groups=visits[subject]))
)

model = partita.fit(train, subject=subject, updates=arguments.updates)
model.save(directory / "model")
synthetic = model.sample(len(visits), seed=0)
synthetic.to_csv(directory / "synthetic.csv", index=False, mode="x")

scores = partita.evaluate(
    holdout, synthetic, train, subject=subject, report=directory / "report.html"
)
print(f"AUC {scores['auc']:.2f}, where 0.5 is best; {scores['violations']} violations")
for name in ("train_copies", "near_copies", "membership_auc"):
    print(f"{name}: {scores[name]:.3f}; other patients' rows get {scores[f'{name}_baseline']:.3f}")
