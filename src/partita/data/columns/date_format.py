"""The spelling of dates as text: its inference, its parser and the parser's inverse.

A format is that of `strftime`, with modifiers that keep the spelling: `%-d` has no padding, `%^b`
is upper case, `%_p` is lower case, `%3f` has three digits, `%:z` has a colon, `%.z` has only hours,
and `%#z` is "Z" for UTC.
"""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from partita.errors import PartitaError

_MONTHS = pd.date_range("2000-01", periods=12, freq="MS").month_name().str.lower().tolist()
_WEEKDAYS = pd.date_range("2000-01", periods=7).day_name().str.lower().tolist()
_NAME_DIRECTIVES = {
    **dict.fromkeys(_MONTHS, "B"),
    **dict.fromkeys(_WEEKDAYS, "A"),
    **{name[:3]: "b" for name in _MONTHS},
    **{name[:3]: "a" for name in _WEEKDAYS},
}
_DIRECTIVE = re.compile(r"(%[-^_:.#\d]?[A-Za-z])")
_TIME = re.compile(
    r"(?P<hour>\d\d?):\d\d(?P<second>:\d\d(\.(?P<fraction>\d{1,9}))?)?"
    r"(?P<half> ?([AP]M|[ap]m))?(?P<space> ?)(?P<zone>Z|UTC|GMT|[+-]\d\d(:?\d\d)?)?$"
)
_COMPACT_FORMATS = {
    r"\d{8}": "%Y%m%d",
    r"\d{12}": "%Y%m%d%H%M",
    r"\d{14}": "%Y%m%d%H%M%S",
    r"\d{8}T\d{6}": "%Y%m%dT%H%M%S",
    r"\d{8}T\d{6}Z": "%Y%m%dT%H%M%S%#z",
}
# The orders of day, month and year. Of those that parse equally many cells, the first is taken.
_FIELD_ORDERS = ("dmy", "mdy", "ymd", "ym", "my")
_MAX_DATE_LENGTH = 60
# Text of which a smaller share has one format is not dates with a few errors.
_MIN_PARSED_SHARE = 0.9


def infer_date_format(cells: pd.Series, sample: list[str], day_first: bool | None) -> str | None:
    """Return the format of nearly all `cells`, which are text and not missing, if they have one.

    The formats of `sample`, some of the cells, are tried. Raise if `day_first` must decide.
    """
    spellings: dict[str, list[str]] = {}
    guessed_count = 0
    for cell in sample:
        guesses = list(_guess_formats(cell))
        guessed_count += bool(guesses)
        for guess in guesses:
            pieces = _DIRECTIVE.split(guess)
            # Only some cells show a modifier: 12 is the same with and without padding.
            previous = spellings.get(_remove_modifiers(guess), pieces)
            merged = [max(pair, key=_rank_directive) for pair in zip(previous, pieces, strict=True)]
            spellings[_remove_modifiers(guess)] = merged
    if not sample or guessed_count < _MIN_PARSED_SHARE * len(sample):
        return None

    formats = ["".join(pieces) for pieces in spellings.values()]
    if day_first is not None:
        formats = [item for item in formats if _is_day_first(item) in (None, day_first)] or formats
    counts = {item: parse_date_text(cells, item).count() for item in formats}
    best_formats = [item for item in formats if counts[item] == max(counts.values())]
    # Three fields are certainly dates, of which those in another format must be reported.
    has_day = "d" in best_formats[0] and "%Y%m" not in best_formats[0]
    is_certain = has_day and "%Y" in best_formats[0]
    if counts[best_formats[0]] < _MIN_PARSED_SHARE * len(cells) and not is_certain:
        return None
    if {True, False} <= set(map(_is_day_first, best_formats)) and counts[best_formats[0]]:
        raise PartitaError(
            f"The date {cells.iloc[0]!r} in column {cells.name!r} is ambiguous: the day or the "
            f"month may be first. Give --set day_first=true or --set day_first=false."
        )
    return max(best_formats, key=lambda item: len(_DIRECTIVE.findall(item)))


def parse_date_text(cells: pd.Series, date_format: str) -> pd.Series:
    """Return UTC timestamps, with NaT for invalid cells. A time without an offset is UTC."""
    date_format = _remove_modifiers(date_format)
    # ISO 8601 writers omit a time or a fraction that is zero.
    if re.fullmatch(r"%Y-%m-%d([ T]%H:%M(:%S(\.%f)?)?(%z)?)?", date_format):
        is_complete = cells.str.match(r"\d{4}-\d\d?-\d", na=False)
        cells, date_format = cells.where(is_complete), "ISO8601"
    return pd.to_datetime(cells, format=date_format, errors="coerce", utc=True)


def format_date_text(dates: pd.Series, date_format: str) -> pd.Series:
    """Convert timestamps with a time zone to text: the inverse of `parse_date_text`."""
    text = pd.Series("", dates.index, "str").where(dates.notna())
    for index, piece in enumerate(_DIRECTIVE.split(date_format)):
        text = text + (_format_directive(dates, piece) if index % 2 else piece)
    return text


def _format_directive(dates: pd.Series, directive: str) -> pd.Series:
    """The modifiers of the C library are not portable, so they are applied here."""
    modifier = directive[1:-1]
    text: Any = dates.dt.strftime(f"%{directive[-1]}").astype("str")
    match modifier:
        case "":
            return text.str.zfill(4) if directive == "%Y" else text
        case "-":
            return text.str.removeprefix("0")
        case "^":
            return text.str.upper()
        case "_":
            return text.str.lower()
        case ":" | "#":
            text = text.str[:3] + ":" + text.str[3:5]
            return text.replace("+00:00", "Z") if modifier == "#" else text
        case ".":
            return text.str.removesuffix("00")
        case _:
            return text.str.ljust(int(modifier), "0").str[: int(modifier)]


def _remove_modifiers(date_format: str) -> str:
    return _DIRECTIVE.sub(lambda match: f"%{match[0][-1]}", date_format)


def _rank_directive(directive: str) -> tuple[bool, int, str]:
    return directive == "%#z", len(directive), directive


def _is_day_first(date_format: str) -> bool | None:
    """Return None unless the format starts with a numeric day and month."""
    match = re.match(r"(%[aA]\W+)?%([dm])\W+%[dm]", _remove_modifiers(date_format))
    return None if match is None else match[2] == "d"


def _guess_formats(cell: str) -> Iterator[str]:
    """Yield each format that has the structure of `cell`."""
    if len(cell) > _MAX_DATE_LENGTH or "%" in cell:
        return
    for pattern, date_format in _COMPACT_FORMATS.items():
        if re.fullmatch(pattern, cell):
            yield date_format
    time_format = ""
    if time := _TIME.search(cell):
        cell, time_format = cell[: time.start()], _guess_time_format(time)
        if cell.endswith(("T", ":")):
            cell, time_format = cell[:-1], cell[-1] + time_format
    pieces = re.split(r"(\d+|[^\W\d]+)", cell)
    if pieces[0] or not all(re.fullmatch(r"[-/.,]? ?", piece) for piece in pieces[::2]):
        return
    for order in _FIELD_ORDERS:
        if day_format := _assign_fields(pieces, order):
            yield day_format + time_format


def _assign_fields(pieces: list[str], order: str) -> str | None:
    """Replace the odd `pieces` with directives, if they can be the fields that `order` lists."""
    result, fields = list(pieces), list(order)
    for index in range(1, len(pieces), 2):
        piece = pieces[index]
        name = _NAME_DIRECTIVES.get(piece.lower())
        if name in ("a", "A"):  # a weekday is none of the fields
            result[index] = _add_case_modifier(name, piece)
            continue
        field = fields.pop(0) if fields else None
        if field == "m" and name is not None:
            result[index] = _add_case_modifier(name, piece)
        elif field == "y" and re.fullmatch(r"(\d\d){1,2}", piece):
            result[index] = "%Y" if len(piece) == 4 else "%y"
        elif field in ("d", "m") and re.fullmatch(r"\d\d?", piece):
            result[index] = f"%{field}" if len(piece) == 2 else f"%-{field}"
        else:
            return None
    date_format = "".join(result)
    # Two numbers are a fraction, a range or a score, unless they are as in 2021-09 and 09/2021.
    is_numeric_pair = len(order) == 2 and "m" in date_format
    if fields or (is_numeric_pair and not re.fullmatch("%Y[-/]%m|%-?m[-/]%Y", date_format)):
        return None
    return date_format


def _add_case_modifier(letter: str, example: str) -> str:
    """Return the directive `letter` with the letter case of `example`."""
    if example.isupper():
        return f"%^{letter}"
    return f"%_{letter}" if example.islower() else f"%{letter}"


def _guess_time_format(time: re.Match[str]) -> str:
    padding = "-" if len(time["hour"]) == 1 else ""
    time_format = f"%{padding}{'I' if time['half'] else 'H'}:%M"
    if time["second"]:
        time_format += f":%S.%{len(time['fraction'])}f" if time["fraction"] else ":%S"
    if half := time["half"]:
        time_format += half[:-2] + ("%p" if half.isupper() else "%_p")
    zone = time["zone"] or ""
    if zone not in ("", "UTC", "GMT"):
        zone = {1: "%#z", 3: "%.z", 5: "%z", 6: "%:z"}[len(zone)]
    return time_format + time["space"] + zone
