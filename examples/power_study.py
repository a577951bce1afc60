"""Find how many subjects a study needs to detect a change in one taxon, from earlier counts.

python examples/power_study.py abundance.csv metadata.csv Akkermansia bmi_group lean

Both arms are drawn from the class `population` of the column `label` in the metadata.
"""

import argparse

import partita

parser = argparse.ArgumentParser(description=__doc__)
for name in ("counts_path", "metadata_path", "taxon", "label", "population"):
    parser.add_argument(name)
parser.add_argument("--fold", type=float, default=2)
parser.add_argument("--subject", help="the metadata's column of subjects, if some are repeated")
parser.add_argument("--sample-sizes", type=int, nargs="+", default=[20, 50, 100])
parser.add_argument("--replicates", type=int, default=200)
parser.add_argument("--updates", type=int, help="by default, training chooses")
arguments = parser.parse_args()

model = partita.fit(
    arguments.counts_path,
    metadata=arguments.metadata_path,
    label=arguments.label,
    subject=arguments.subject,
    updates=arguments.updates,
)
table = partita.estimate_power(
    model,
    {arguments.taxon: arguments.fold},
    arguments.sample_sizes,
    replicates=arguments.replicates,
    label=arguments.population,
)
print(table[["sample_size", "power", "power_low", "power_high", "fdr"]].to_string(index=False))
