"""The flags of the train command. Each is a field of a settings dataclass, which gives its type and its help text."""

import argparse
import ast
import difflib
import inspect
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, NoReturn, Union, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from ..data import DataSettings
from ..model.config import DERIVED_FIELDS, Coefficient, ModelConfig
from .auto_settings import get_auto_rules
from .config import SECTION_NAMES, LossSettings, RunOptions, TrainSettings
from .presets import PRESETS

_PROGRAM = "python -m bsdegen_fast.train"
_USAGE_ERROR_STATUS = 2
_DESCRIPTION = f"""\
Trains BSDE-Gen. If --out holds a run, it resumes with its stored settings.

examples:
  {_PROGRAM}
  {_PROGRAM} --data photos/ --image-size 32 --feature-extractor timm/resnet18.a1_in1k
  {_PROGRAM} --data table.csv --out runs/table"""
_EPILOG = "The defaults shown are the preset's: --preset paper --help shows those of paper."


@dataclass(frozen=True)
class CommandOptions:
    """The flags that select the base settings and the run directory."""

    preset: str = "quick"
    """The settings to start from, which other flags then change. For a table file the default is table."""
    settings: Path | None = None
    """A settings file, or a run directory, to start from instead of a preset."""
    out: Path | None = None
    """The run directory. With None, runs/PRESET, or runs/custom for --settings and --init-from."""


_COMMON_GROUP = "common flags"
_COMMON_FLAGS = (
    "data",
    "out",
    "preset",
    "steps",
    "batch_size",
    "learning_rate",
    "image_size",
    "conditional",
    "init_from",
    "device",
)
_GROUP_TITLES: dict[type, str] = {
    DataSettings: "data",
    TrainSettings: "optimisation",
    ModelConfig: "model",
    LossSettings: "loss",
    RunOptions: "launch",
    CommandOptions: "other",
}
_METAVARS = {
    "data": "NAME|PATH",
    "feature_extractor": "NAME|PATH",
    "context": "FILE.npy",
    "init_from": "PATH",
    "preset": "{" + ",".join(PRESETS) + "}",
}


class _Flag(NamedTuple):
    name: str  # of the field
    annotation: Any  # without its range, which is checked when the run starts
    owner: type  # the dataclass

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_coefficient(self) -> bool:
        return self.annotation in (Coefficient, Coefficient | None)

    @property
    def value_types(self) -> tuple[Any, ...]:
        """The members of the annotation's union, or the annotation itself."""
        if get_origin(self.annotation) in (Union, UnionType):
            return get_args(self.annotation)
        return (self.annotation,)

    @property
    def takes_sequence(self) -> bool:
        return not self.is_coefficient and any(get_origin(member) is tuple for member in self.value_types)

    @property
    def takes_scalar(self) -> bool:
        return any(member is not NoneType and get_origin(member) is not tuple for member in self.value_types)


@cache
def _collect_flags() -> dict[str, _Flag]:
    flags = {}
    for owner in _GROUP_TITLES:
        for name, annotation in get_type_hints(owner).items():
            is_section = owner is TrainSettings and name in SECTION_NAMES
            if not is_section and name not in DERIVED_FIELDS:
                flags[name] = _Flag(name, annotation, owner)
    return flags


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """The values of the flags in `arguments`, by field name and in order. `--help` is under "help".

    A flag that is absent has no entry, and neither has `auto` for a setting that presets choose from the images.
    An unknown flag or a value of the wrong type ends the process with status 2.
    """
    parser = _build_parser(describe_flag=lambda _: "")
    namespace, unknown_arguments = parser.parse_known_args([_normalize_spelling(word) for word in arguments])
    if unknown_arguments:
        parser.error(_describe_unknown_argument(unknown_arguments[0]))

    auto_names: set[str] = set()
    for preset in PRESETS.values():
        auto_names.update(get_auto_rules(preset))

    values = {}
    for name, words in vars(namespace).items():
        if isinstance(words, bool):
            values[name] = words
        elif words != ["auto"] or name not in auto_names:
            values[name] = _convert_words(_collect_flags()[name], words, parser)
    return values


def _normalize_spelling(word: str) -> str:
    """Accepts `--batch_size` for `--batch-size`."""
    if not word.startswith("--"):
        return word
    option, separator, value = word.partition("=")
    return option.replace("_", "-") + separator + value


def _describe_unknown_argument(word: str) -> str:
    options = [flag.option for flag in _collect_flags().values()]
    similar_options = difflib.get_close_matches(word.partition("=")[0], options, n=1)
    advice = f"did you mean {similar_options[0]}?" if similar_options else "see --help"
    return f"unrecognized argument {word}; {advice}"


def _convert_words(flag: _Flag, words: list[str], parser: argparse.ArgumentParser) -> Any:
    if words == ["None"] and NoneType in flag.value_types:
        return None
    try:
        value: Any = words[0] if len(words) == 1 and flag.takes_scalar else words
        if flag.is_coefficient and value.lstrip().startswith("["):
            value = json.loads(value)
        return TypeAdapter(flag.annotation).validate_python(value)
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error}"
    parser.error(f"{flag.option} cannot be {' '.join(words)!r}: {cause}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print(f"error: {message}", file=sys.stderr)
        sys.exit(_USAGE_ERROR_STATUS)


class _ConditionalAction(argparse.Action):
    """`--conditional COLUMN` is short for `--conditional --label-column COLUMN`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, column: Any, option: str | None = None) -> None:
        namespace.conditional = True
        if column is not None:
            namespace.label_column = [column]


def _build_parser(describe_flag: Callable[[_Flag], str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=_PROGRAM,
        usage="%(prog)s [FLAGS]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
    )
    groups = {title: parser.add_argument_group(title) for title in (_COMMON_GROUP, *_GROUP_TITLES.values())}
    flags = _collect_flags()
    other_names = [name for name in flags if name not in _COMMON_FLAGS]
    for name in (*_COMMON_FLAGS, *other_names):
        flag = flags[name]
        group = groups[_COMMON_GROUP if name in _COMMON_FLAGS else _GROUP_TITLES[flag.owner]]
        help_text = describe_flag(flag).replace("%", "%%")
        group.add_argument(flag.option, help=help_text, **_get_argparse_options(flag))
    groups["model"].add_argument(
        "--no-conditional", dest="conditional", action="store_false", help="Turns --conditional off."
    )
    groups["other"].add_argument("-h", "--help", action="store_true", help="Shows this text.")
    return parser


def _get_argparse_options(flag: _Flag) -> dict[str, Any]:
    if flag.name == "conditional":
        return {"action": _ConditionalAction, "nargs": "?", "const": None, "metavar": "COLUMN"}
    if flag.annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"nargs": "*" if flag.takes_sequence else 1, "metavar": _format_metavar(flag)}


def _format_metavar(flag: _Flag) -> str:
    if flag.name in _METAVARS:
        return _METAVARS[flag.name]
    if flag.is_coefficient:
        return "NUMBER|JSON"
    value_type = flag.value_types[0]
    if get_origin(value_type) is Literal:
        return "{" + ",".join(get_args(value_type)) + "}"
    if get_origin(value_type) is tuple:
        value_type = get_args(value_type)[0]
    return value_type.__name__.upper()


def format_help(settings: TrainSettings, command_options: CommandOptions) -> str:
    """The text of `--help`, with the values of the arguments as the defaults."""
    defaults = settings.flatten() | get_auto_rules(settings) | vars(RunOptions()) | vars(command_options)

    def describe_flag(flag: _Flag) -> str:
        docstring = _read_field_docstrings(flag.owner).get(flag.name, "")
        return f"{docstring} (default: {_format_default(flag, defaults[flag.name])})"

    return _build_parser(describe_flag).format_help()


def _format_default(flag: _Flag, value: object) -> str:
    if not isinstance(value, tuple):
        return str(value)
    if flag.is_coefficient:
        return json.dumps(value)
    return " ".join(str(item) for item in value) or "empty"


@cache
def _read_field_docstrings(dataclass_type: type) -> dict[str, str]:
    """The string that follows each field in the source. Python does not keep these at run time."""
    (class_node,) = ast.parse(inspect.getsource(dataclass_type)).body
    assert isinstance(class_node, ast.ClassDef)
    docstrings = {}
    for node, next_node in pairwise(class_node.body):
        match node, next_node:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(docstring))):
                docstrings[name] = docstring
    return docstrings
