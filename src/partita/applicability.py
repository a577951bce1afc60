"""Where each option applies, and the check that rejects an option that would have no effect."""

import reprlib
from collections.abc import Callable, Mapping, Set
from enum import Enum
from typing import Any, Literal, NamedTuple

from partita.errors import PartitaError

type Command = Literal["train", "inspect", "adopt", "distill", "evaluate"]


class Trait(Enum):
    """A property of a command's input. The value describes it in error messages."""

    TABLE = "a table"
    NAMED_COLUMNS = "a table with named columns (a file or a DataFrame)"
    HEADER_ROW = "a text or Excel table"
    ENCODED_TEXT = "a delimited text file"
    WORKSHEETS = "an Excel workbook"
    TRANSPOSABLE = "a text, Excel or Parquet table"
    TRANSPOSED = "a table whose samples are columns (samples=columns)"
    TEXT_DATES = "a table with dates stored as text"
    JOINED_COLUMNS = "a table that lacks the `label` column or a covariate"
    IMAGES = "images"
    IMAGE_DIRECTORY = "a directory of image files"
    IMAGE_ARRAY = "images in an array, a tensor, or an .npy or .npz file"
    STATISTICS = "a file of feature statistics"
    MODEL = "a model given as `synthetic`"


class Facts(NamedTuple):
    """What decides whether an option applies.

    Attributes:
        traits: The union of the inputs' traits, so an option applies if any input uses it.
        settings: Every setting by dotted name, with the defaults and the preset applied.
    """

    traits: Set[Trait]
    settings: Mapping[str, Any]


class Condition(NamedTuple):
    """`requirement` completes "applies only to". An error shows the `reported_settings`."""

    requirement: str
    predicate: Callable[[Facts], bool]
    reported_settings: tuple[str, ...] = ()


class Scope(NamedTuple):
    """An option applies to `commands`, if all `conditions` hold.

    `neutral_value` requests what happens anyway where they do not hold, and is accepted there.
    """

    commands: tuple[Command, ...]
    conditions: tuple[Condition, ...] = ()
    neutral_value: object = None


def _require_traits(*traits: Trait) -> tuple[Condition, ...]:
    def build_condition(trait: Trait) -> Condition:
        return Condition(trait.value, lambda facts: trait in facts.traits)

    return tuple(map(build_condition, traits))


def _require_setting(name: str, *values: object, requirement: str) -> Condition:
    return Condition(requirement, lambda facts: facts.settings[name] in values, (name,))


def _require_disjoint(name: str, *other_names: str) -> Condition:
    def is_disjoint(facts: Facts) -> bool:
        columns = set(facts.settings[name])
        return all(columns.isdisjoint(facts.settings[other]) for other in other_names)

    return Condition("columns that are given no other type", is_disjoint, (name, *other_names))


def _has_sigmoid_schedule(facts: Facts) -> bool:
    settings = facts.settings
    if settings["schedule"] is not None:
        return settings["schedule"] == "sigmoid"
    return settings["recipe"] == "residual" or settings["process"] == "dirichlet"


def _has_matching_network(facts: Facts) -> bool:
    network_type = facts.settings["network.type"]
    required_trait = {"mlp": Trait.TABLE, "unet": Trait.IMAGES}.get(network_type)
    return network_type == "custom" or required_trait in facts.traits


def _has_attention(facts: Facts) -> bool:
    """Every family but `lean` has attention in its middle block."""
    return facts.settings["network.family"] != "lean" or bool(facts.settings["network.attention"])


def _has_attention_levels(facts: Facts) -> bool:
    level_count = len(facts.settings["network.widths"])
    return all(0 <= level < level_count for level in facts.settings["network.attention"])


_TRAIN: tuple[Command, ...] = ("train",)
_EVALUATE: tuple[Command, ...] = ("evaluate",)
_TRAIN_OR_ADOPT: tuple[Command, ...] = ("train", "adopt")
_RUNS: tuple[Command, ...] = ("train", "adopt", "distill")
# `adopt` takes only images, and its checkpoint fixes their size.
_READERS: tuple[Command, ...] = ("train", "inspect", "evaluate")

_TABLE = _require_traits(Trait.TABLE)
_IMAGES = _require_traits(Trait.IMAGES)
_RESIZED_FILES = (
    *_require_traits(Trait.IMAGE_DIRECTORY),
    _require_setting("tile", None, requirement="images read without `tile`"),
)
_GAUSSIAN = _require_setting("process", "gaussian", requirement="Gaussian noise")
_DIRICHLET = _require_setting(
    "process", "dirichlet", requirement="Dirichlet noise (process=dirichlet)"
)
_RESIDUAL = _require_setting("recipe", "residual", requirement="recipe=residual")
_PUBLISHED = _require_setting("recipe", "published", requirement="recipe=published")
_NOT_PUBLISHED = _require_setting(
    "recipe", "residual", "fine-tuned", requirement="recipe=residual or fine-tuned"
)
_RANKS = _require_setting("encoding", "rank", requirement="encoding=rank")
_TOKENS = (
    *_TABLE,
    _RESIDUAL,
    _RANKS,
    _require_setting("tokens", None, "all", "required", requirement="a model that has tokens"),
)
_PATCH_GROUPS = _require_setting(
    "groups", "patch", "irregular", "random", requirement="groups=patch, irregular or random"
)
_NO_SOURCE = _require_setting(
    "pretrained", None, requirement="a run without `pretrained`, whose source decides it"
)
_NO_SOURCE_NETWORK = _NO_SOURCE._replace(
    predicate=lambda facts: (
        facts.settings["pretrained"] is None or facts.settings["network.type"] == "custom"
    )
)
_NO_LABEL = _require_setting("label", None, requirement="data read without `label`")
_NO_HEAD_COUNT = _require_setting(
    "network.heads", None, requirement="a U-Net without `network.heads`"
)
_SEVERAL_CLUSTERS = Condition(
    "a model with at least 2 clusters", lambda facts: facts.settings["clusters"] != 1, ("clusters",)
)
_HELD_OUT = Condition(
    "a run with held-out data", lambda facts: facts.settings["held_out"] != 0, ("held_out",)
)
_SIGMOID = Condition("schedule=sigmoid", _has_sigmoid_schedule, ("schedule", "recipe", "process"))
_MATCHING_NETWORK = Condition(
    "a table with network.type=mlp, or images with network.type=unet",
    _has_matching_network,
    ("network.type",),
)
_BUILT_IN_NETWORK = Condition(
    "a built-in network",
    lambda facts: facts.settings.get("network.type") not in ("custom", "adopted"),
)
_ATTENTION = Condition(
    "a U-Net with attention", _has_attention, ("network.family", "network.attention")
)
_ATTENTION_LEVELS = Condition(
    "indices of `network.widths`", _has_attention_levels, ("network.widths",)
)
_REAL_IMAGES = Condition(
    f"images given as `real`, not {Trait.STATISTICS.value}",
    lambda facts: Trait.STATISTICS not in facts.traits,
)
_RUNS_NETWORK = Condition(
    "an evaluation that runs a network: of images, or of a model",
    lambda facts: not facts.traits.isdisjoint({Trait.IMAGES, Trait.MODEL}),
)

# The scope of a section, such as `dirichlet`, covers its fields. An option with several scopes has
# one for each group of commands.
SCOPES: dict[str, list[Scope]] = {
    "minutes": [Scope(_RUNS)],
    "updates": [Scope(_RUNS)],
    "seed": [Scope(_RUNS)],
    "device": [Scope(_RUNS), Scope(_EVALUATE, (_RUNS_NETWORK,), neutral_value="cpu")],
    # Reading
    "label": [Scope(_READERS, _require_traits(Trait.NAMED_COLUMNS))],
    "metadata": [Scope(_READERS, _require_traits(Trait.NAMED_COLUMNS, Trait.JOINED_COLUMNS))],
    "covariates": [Scope(_READERS, _require_traits(Trait.NAMED_COLUMNS))],
    "subject": [Scope(_READERS, _TABLE)],
    "parts": [Scope(_READERS, _TABLE)],
    "ids": [Scope(_READERS, _TABLE)],
    "categories": [Scope(_READERS, (*_TABLE, _require_disjoint("categories", "ids")))],
    "numbers": [Scope(_READERS, (*_TABLE, _require_disjoint("numbers", "ids", "categories")))],
    "constraints": [Scope(_READERS, _TOKENS)],
    "ignored_constraints": [Scope(_READERS, _TOKENS)],
    "samples": [Scope(_READERS, _require_traits(Trait.TRANSPOSABLE))],
    "sheet": [Scope(_READERS, _require_traits(Trait.WORKSHEETS))],
    "rank": [Scope(_READERS, _require_traits(Trait.TRANSPOSABLE, Trait.TRANSPOSED))],
    "day_first": [Scope(_READERS, _require_traits(Trait.TEXT_DATES))],
    "header": [Scope(_READERS, _require_traits(Trait.HEADER_ROW))],
    "decimal": [Scope(_READERS, _require_traits(Trait.NAMED_COLUMNS))],
    "text_encoding": [Scope(_READERS, _require_traits(Trait.ENCODED_TEXT))],
    "encoding": [Scope(_TRAIN, (*_TABLE, _NO_SOURCE))],
    "tokens": [Scope(_TRAIN, _TOKENS, neutral_value="none")],
    "layout": [Scope((*_READERS, "adopt"), _require_traits(Trait.IMAGE_ARRAY))],
    "size": [Scope(_READERS, _RESIZED_FILES)],
    "square": [Scope(_READERS, _RESIZED_FILES, neutral_value=False)],
    "tile": [Scope(_READERS, _IMAGES)],
    "autoencoder": [Scope(_TRAIN, (*_IMAGES, _NO_SOURCE))],
    # Clusters
    "clusters": [Scope(_TRAIN_OR_ADOPT)],
    "partition": [Scope(_TRAIN_OR_ADOPT)],
    "assignment": [Scope(_TRAIN_OR_ADOPT)],
    "smallest_cluster": [Scope(_TRAIN_OR_ADOPT)],
    "conditional": [Scope(_TRAIN)],
    "unconditional": [Scope(_TRAIN)],
    # The process
    "process": [Scope(_TRAIN, (_NO_SOURCE,))],
    "recipe": [Scope(_TRAIN, (_NO_SOURCE,))],
    "schedule": [Scope(_TRAIN, (_NO_SOURCE,))],
    "schedule_power": [Scope(_TRAIN, (_NO_SOURCE, _SIGMOID))],
    "target": [
        Scope(_TRAIN, (_NO_SOURCE, _GAUSSIAN, _PUBLISHED), neutral_value="noise"),
        Scope(_EVALUATE, _TABLE),  # not the setting, but an argument: the column to predict
    ],
    "groups": [Scope(_TRAIN, (_NO_SOURCE, _DIRICHLET))],
    "dirichlet": [Scope(_TRAIN, (_NO_SOURCE, _DIRICHLET))],
    "dirichlet.patch": [Scope(_TRAIN, (_PATCH_GROUPS,))],
    # The network and its training
    "pretrained": [Scope(_TRAIN)],
    "network": [Scope(_TRAIN, (_NO_SOURCE_NETWORK, _MATCHING_NETWORK))],
    "network.attention": [Scope(_TRAIN, (_ATTENTION_LEVELS,))],
    "network.heads": [Scope(_TRAIN, (_ATTENTION,))],
    "network.head_width": [Scope(_TRAIN, (_ATTENTION, _NO_HEAD_COUNT))],
    "heads": [Scope(_TRAIN_OR_ADOPT)],
    "heads.share": [Scope(_TRAIN)],
    "heads.variance": [Scope(_TRAIN_OR_ADOPT, (_GAUSSIAN,))],
    "heads.label_loss": [Scope(_TRAIN_OR_ADOPT, (_SEVERAL_CLUSTERS,))],
    "heads.label_network": [Scope(_TRAIN, (_SEVERAL_CLUSTERS,))],
    "precision": [Scope(_TRAIN_OR_ADOPT)],
    "batch_size": [Scope(_RUNS)],
    "micro_batch": [Scope(_TRAIN)],
    "compile": [Scope(_TRAIN)],
    "optimiser": [Scope(_TRAIN, (_BUILT_IN_NETWORK,), neutral_value="adam")],
    "learning_rate": [Scope(("train", "distill"))],
    "decay": [Scope(_TRAIN)],
    "ema": [Scope(_TRAIN)],
    "augment": [Scope(_TRAIN, _IMAGES, neutral_value=0)],
    "emphasis": [Scope(_TRAIN, (*_IMAGES, _RESIDUAL, _HELD_OUT), neutral_value=False)],
    "distill": [Scope(_TRAIN, (*_IMAGES, _NOT_PUBLISHED), neutral_value=0)],
    "held_out": [Scope(_TRAIN)],
    # Arguments that are not settings
    "preset": [Scope(_TRAIN, (*_IMAGES, _NO_SOURCE))],
    "labels": [Scope(("train", "inspect"), (_NO_LABEL,))],
    "features": [Scope(_EVALUATE, _IMAGES)],
    "cache": [Scope(_EVALUATE, (*_IMAGES, _REAL_IMAGES))],
    "steps": [Scope(_EVALUATE, _require_traits(Trait.MODEL))],
    "n": [Scope(_EVALUATE, _require_traits(Trait.MODEL))],
}


def check_options(command: Command, options: Mapping[str, object], facts: Facts) -> None:
    """Raise `PartitaError` for the first of `options` that would have no effect.

    Args:
        options: What the user gave, by dotted name. `None` means not given.
        facts: Before the data is read, `traits` are those that it may have. Check again after.
    """
    for name, value in options.items():
        if value is None:
            continue
        section = name.partition(".")[0]
        for key in (section, name):
            if key in SCOPES and (problem := _find_problem(SCOPES[key], command, name, facts)):
                raise PartitaError(f"{_format_option(name, value)} {problem}.")


def _find_problem(scopes: list[Scope], command: Command, name: str, facts: Facts) -> str | None:
    scope = next((scope for scope in scopes if command in scope.commands), None)
    if scope is None:
        commands = ", ".join(f"`{command}`" for scope in scopes for command in scope.commands)
        return f"applies only to {commands}; got the command `{command}`"
    if scope.neutral_value is not None and facts.settings[name] == scope.neutral_value:
        return None
    for requirement, predicate, reported_settings in scope.conditions:
        if not predicate(facts):
            actual = ", ".join(
                f"{key}={reprlib.repr(facts.settings[key])}" for key in reported_settings
            )
            return f"applies only to {requirement}" + (f"; got {actual}" if actual else "")
    return None


def _format_option(name: str, value: object) -> str:
    """Arrays and sections are too long for a one-line message."""
    if isinstance(value, str | int | float):
        return f"The option `{name}={value}`"
    return f"The option `{name}`"
