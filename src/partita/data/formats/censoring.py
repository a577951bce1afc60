"""The syntax of a censored cell, such as `<0.01`, `bdl` or `>500`."""

import pandas as pd

_NUMBER = r"[-−$€£]?[.,]?\d.*"
_LEFT_LIMIT = r"(?:m?dl|l?lo[dq]|[lpq]ql|ql|rl|lor|lld|detection limit)"
_RIGHT_LIMIT = r"(?:u?lo[dlq]|udl|uql|max)"
_LEFT_WORD = (
    r"b\.?d\.?(?:l\.?)?|n\.?d\.?|b(?:lo?[dq]|ql)|lo[dq]|not detected|non-?detect|undetected"
    r"|below (?:lo[dq]|detection(?: limit)?)"
)
_LEFT_CENSORED = rf"(?:<=?|≤)\s*(?:{_NUMBER}|{_LEFT_LIMIT})|{_LEFT_WORD}"
_RIGHT_CENSORED = rf"(?:>=?|≥)\s*(?:{_NUMBER}|{_RIGHT_LIMIT})"

# It ignores case, and its syntax is common to `re` and to Arrow's RE2.
CENSORED_PATTERN = f"^(?:{_LEFT_CENSORED}|{_RIGHT_CENSORED})$"


def find_censored_cells(cells: pd.Series) -> pd.DataFrame:
    """Return a row for each censored one of `cells`, indexed by its position.

    The columns are the stripped `text`, `is_left`, and `digits`: the text of the limit, if any.
    """
    if cells.dtype.kind != "O":
        cells = cells.iloc[:0]
    text = cells.reset_index(drop=True).astype("str").str.strip()
    text = text[text.str.match(CENSORED_PATTERN, case=False)]
    return pd.DataFrame(
        {
            "text": text,
            "is_left": ~text.str.match("[>≥]"),
            "digits": text.str.extract(rf"^[<>≤≥]=?\s*({_NUMBER})", expand=False),
        }
    )
