"""From the text of options to keyword arguments."""

import tomllib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from typer import Context

from partita.errors import PartitaError

# These are names, even if they look like numbers.
_TEXT_SETTINGS = ("label", "subject", "sheet", "text_encoding")


def collect_settings(context: Context) -> dict[str, Any]:
    """Return each given option that has the name of a setting, and then each `--set`."""
    from partita.settings import Settings

    names = Settings.__struct_fields__
    settings = {
        name: value for name in names if (value := context.params.get(name)) not in (None, ())
    }
    if settings.get("clusters", "").isdecimal():
        settings["clusters"] = int(settings["clusters"])
    overrides = parse_assignments(context.params["overrides"], "--set", "KEY=VALUE")
    for dotted_name, text in overrides.items():
        _apply_override(settings, dotted_name, text)
    # As a keyword, such a key would bind to another parameter of the function that is called.
    if unknown_keys := settings.keys() - set(names):
        key = min(unknown_keys)
        has_option = any(f"--{key}" in parameter.opts for parameter in context.command.params)
        advice = f" Use --{key} instead." if has_option else ""
        raise PartitaError(f"--set takes a setting of docs/reference.md; got {key}.{advice}")
    return settings


def parse_assignments(texts: Sequence[str] | None, option: str, metavar: str) -> dict[str, str]:
    """Split each `name=value` of a repeated `option`, whose format errors show as `metavar`."""
    values: dict[str, str] = {}
    for text in texts or ():
        name, separator, value = text.partition("=")
        if not separator:
            raise PartitaError(f"{option} takes {metavar}; got {text!r}.")
        if name in values:
            raise PartitaError(
                f"{option} takes {metavar} once for each name; "
                f"got {name}={values[name]} and {text}."
            )
        values[name] = value
    return values


def parse_folds(texts: Sequence[str] | None) -> dict[str, float]:
    """Return the factor for each part in the values of `--plant`."""
    folds = {}
    for part, text in parse_assignments(texts, "--plant", "PART=FOLD").items():
        try:
            folds[part] = float(text)
        except ValueError:
            raise PartitaError(
                f"--plant takes a number as FOLD, as in clay=0.5; got {part}={text}."
            ) from None
    return folds


def parse_depths(text: str | None) -> int | list[int] | None:
    """Return the value of `--depth`: an integer, or those on the lines of the file `text`."""
    from partita.runtime.files import expand_path

    if text is None:
        return None
    with suppress(ValueError):
        return int(text)
    path = expand_path(text)
    if not path.is_file():
        raise PartitaError(f"--depth takes an integer, or a file with one a line; got {text!r}.")
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    return parse_integers([line for line in lines if line.strip()], f"Each line of {path}")


def parse_integers(texts: Sequence[str], subject: str) -> list[int]:
    """Convert `texts`, which an error calls `subject`."""
    for text in texts:
        if not text.strip().isdecimal():
            raise PartitaError(f"{subject} must be an integer in plain digits; got {text!r}.")
    return [int(text) for text in texts]


def _apply_override(settings: dict[str, Any], dotted_name: str, text: str) -> None:
    *section_names, key = dotted_name.split(".")
    section = settings
    for section_name in section_names:
        section = section.setdefault(section_name, {})
        if not isinstance(section, dict):
            raise PartitaError(
                f"--set {dotted_name}={text} requires `{section_name}` to be a section; "
                f"got {section_name}={section!r}."
            )
    if key in section:
        raise PartitaError(
            f"--set {dotted_name}={text} repeats `{dotted_name}`; expected one value."
        )
    section[key] = text if key in _TEXT_SETTINGS else _parse_toml_value(text)


def _parse_toml_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # a string needs no quotes
        return text
