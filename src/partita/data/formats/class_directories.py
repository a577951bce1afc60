"""Class names as directory names, by a reversible percent-encoding."""

import re
from urllib.parse import unquote

_EMPTY_LABEL_NAME = "%"
_UNSAFE_CHARACTERS = re.compile(
    r"""
    [\\/:*?"<>|\x00-\x1f] | [. ]\Z         # Windows forbids or strips these
    | ^(?=(?:CON|PRN|AUX|NUL|COM\d|LPT\d)(?:\.|\Z)).  # and reserves these names
    | ^\. | ^_(?=_MACOSX)                  # hidden directories are not read
    | %(?=[0-9A-F]{2}) | ^%\Z              # these would be decoded
    """,
    re.VERBOSE | re.IGNORECASE,
)


class ClassDirectories:
    """Gives each label a directory name of its own, even on a file system that ignores case."""

    def __init__(self) -> None:
        self._labels_by_folded_name: dict[str, str] = {}

    def get_name(self, label: str) -> str:
        name = _encode_unsafe(label)
        first_label = self._labels_by_folded_name.setdefault(name.casefold(), label)
        return name if first_label == label else _encode_all(label)


def decode_label(name: str) -> str:
    """Invert `ClassDirectories.get_name`. Any other name, such as `50%ab`, is its own label."""
    label = "" if name == _EMPTY_LABEL_NAME else unquote(name)
    return label if label == name or name in (_encode_unsafe(label), _encode_all(label)) else name


def _encode_unsafe(label: str) -> str:
    return _UNSAFE_CHARACTERS.sub(lambda match: _encode_all(match[0]), label) or _EMPTY_LABEL_NAME


def _encode_all(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="surrogateescape"))
