"""Scores as text, for the terminal and for the report."""

from collections.abc import Iterator

from partita.evaluation.base import Scores
from partita.evaluation.report import Section

_NAME_WIDTH = 17
_VALUE_WIDTH = 18
_MAX_PRINTED_VIOLATION_COUNT = 12
_PRINTED_DISTANCE_COUNT = 3

_COUNT_DESCRIPTIONS = {"real": "number of real samples", "synthetic": "number of synthetic samples"}
# These describe the real data, so they do not vary with the step count.
_REFERENCE_DESCRIPTIONS = {
    "real_duplicates": "fraction of real and training rows that equal another of them",
    "real_utility": "the same model's score when trained on as many real rows",
}
_METRIC_DESCRIPTIONS = {
    "auc": "how well boosted trees separate synthetic from real rows; chance is 0.5",
    "copying": "0 if rows are no nearer to training rows than to held-out ones, 1 if always",
    "zeros": "synthetic minus real fraction of zero parts",
    "exact_copies": "fraction of synthetic rows that equal a real or training row",
    "column_distance": "mean Kolmogorov–Smirnov or total variation distance of a column, 0 to 1",
    "pair_distance": "mean total variation distance of a pair of columns, 0 to 1",
    "violations": "rows with a violated constraint, an unknown category or an extreme value",
    "utility": "score on real rows of a model of the target trained on synthetic rows",
    "kid": "0 is perfect; not comparable with scores on other features",
    "fid": "biased upwards with few samples, so compare at equal counts",
    "precision": "fraction of synthetic images within the support of the real ones",
    "recall": "fraction of real images within the support of the synthetic ones",
    "band_distance": "mean Wasserstein distance of a band, in real standard deviations",
    "spectral_angle": "mean degrees from a pixel's spectrum to the nearest in the other set",
}
_DISCLOSURE_DESCRIPTIONS = {
    "train_copies": "fraction of samples that equal a training sample",
    "near_copies": "fraction of samples unusually near a training sample",
    "unique_copies": "fraction of unique training samples that are replicated",
    "membership_auc": "how well nearness to a sample reveals who was trained on; chance is 0.5",
    "attribute_inference": "fraction of training cells that the nearest sample predicts",
}


def format_summary(scores: Scores) -> str:
    """Return a line for each score with its description, any details, and any table by steps."""
    descriptions = _REFERENCE_DESCRIPTIONS | _METRIC_DESCRIPTIONS
    lines = [
        f"{name:{_NAME_WIDTH}}{text:{_VALUE_WIDTH}}{descriptions.get(name, '')}"
        for name, text in _format_values(scores).items()
        if name not in _DISCLOSURE_DESCRIPTIONS
    ]
    lines += _align_table(_build_disclosure_table(scores))
    lines += _format_details(scores)
    lines += _align_table(_build_step_table(scores))
    return "\n".join(line.rstrip() for line in lines)


def build_score_sections(scores: Scores, baseline: Scores, has_train: bool) -> Iterator[Section]:
    """Yield the first sections. With `has_train`, `baseline` scores the training data."""
    baseline_texts = _format_values(baseline)
    descriptions = _COUNT_DESCRIPTIONS | _REFERENCE_DESCRIPTIONS | _METRIC_DESCRIPTIONS
    rows = [
        [name, text, baseline_texts.get(name, ""), descriptions.get(name, "")]
        for name, text in _format_values(scores).items()
        if name != "caution" and name not in _DISCLOSURE_DESCRIPTIONS
    ]
    source = "the training data" if has_train else "half of the real data"
    if "caution" in scores:
        yield Section("Caution", scores["caution"])
    yield Section(
        "Scores",
        f"Each is against held-out real data. “Other real” scores {source} in the same way.",
        [["Score", "synthetic", "other real", "Meaning"], *rows],
    )
    if table := _build_disclosure_table(scores):
        yield Section(
            "Disclosure",
            "What the samples reveal about the training data. The baseline is measured on the "
            "real holdout data, which the model never saw: only an excess over it is disclosure.",
            table,
        )
    if counts := scores.get("by_violation"):
        yield Section(
            "Violations",
            "Each constraint detected in the real data, and each column with an unknown category "
            "or a value far out of range. One row may be counted in several.",
            [["Rows", "Violation"], *([f"{count:,}", name] for name, count in counts.items())],
        )
    if table := _build_step_table(scores):
        yield Section("Quality against steps", "A step is one call of the network.", table)


def _align_table(table: list[list[str]]) -> list[str]:
    """Return a blank line and the rows of `table`, or nothing if it has no rows."""
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    lines = ["".join(map(str.ljust, row, widths, strict=True)) for row in table]
    return ["", *lines] if lines else []


def _build_disclosure_table(scores: Scores) -> list[list[str]]:
    """Return a header and a row for each disclosure score, or no rows if there is none."""
    texts = _format_values(scores)
    rows = [
        [name, texts[name], f"{scores[f'{name}_baseline']:.3f}", description]
        for name, description in _DISCLOSURE_DESCRIPTIONS.items()
        if name in scores
    ]
    return [["disclosure", "synthetic", "baseline", "meaning"], *rows] if rows else []


def _format_details(scores: Scores) -> Iterator[str]:
    """Yield the lines that list a table's violations, and its worst columns and pairs."""
    violations = [
        f"{count:7,}  {name}" for name, count in scores.get("by_violation", {}).items() if count
    ]
    if (omitted_count := len(violations) - _MAX_PRINTED_VIOLATION_COUNT) > 0:
        violations[-omitted_count:] = [f"  and {omitted_count:,} more, which --json lists"]
    columns = [f"{value:7.3f}  {name}" for name, value in scores.get("by_column", {}).items()]
    pairs = [
        f"{value:7.3f}  {first} × {second}"
        for first, second, value in scores.get("worst_pairs", ())
    ]
    for title, lines in (
        ("rows by violation", violations),
        ("worst columns", columns[:_PRINTED_DISTANCE_COUNT]),
        ("worst pairs", pairs[:_PRINTED_DISTANCE_COUNT]),
    ):
        if lines:
            yield from ("", title, *lines)


def _format_values(scores: Scores) -> dict[str, str]:
    """Format each scalar score, with its standard error if it has one."""
    texts = {}
    for name, value in sorted(scores.items(), key=lambda item: item[0] == "caution"):
        if name.endswith(("_error", "_baseline")) or isinstance(value, list | dict):
            continue
        texts[name] = f"{value:.3f}" if isinstance(value, float) else str(value)
        if (error := scores.get(f"{name}_error")) is not None:
            texts[name] += f" ± {error:.3f}"
    return texts


def _build_step_table(scores: Scores) -> list[list[str]]:
    """Return a header and a row for each step count, or no rows unless a model was scored."""
    if "by_steps" not in scores:
        return []
    names = [name for name in _METRIC_DESCRIPTIONS | _DISCLOSURE_DESCRIPTIONS if name in scores]
    table = [["steps", *names]]
    for step_count, step_scores in scores["by_steps"].items():
        texts = _format_values(step_scores)
        table.append([str(step_count), *(texts[name] for name in names)])
    return table
