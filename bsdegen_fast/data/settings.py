"""Which data to load and how to read it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Literal, get_args, get_origin

from ..tabular.errors import TableError
from ..tabular.overrides import ColumnOverrides, parse_column_types
from .errors import DataError

Split = Literal["train", "test"]
Layout = Literal["auto", "channels-first", "channels-last", "vectors", "series", "fields"]

# The words that name each split in a directory, file or array name, in order of preference.
SPLIT_WORDS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "test": ("test", "testing", "t10k", "val", "valid", "validation"),
}
_COLUMN_FIELDS = ("drop_columns", "keep_columns", "column_types")


def _convert_to_strings(value: str | Iterable[object]) -> tuple[str, ...]:
    """Converts one string, an iterable, or a dict of pairs to the flat tuple that the command line gives."""
    if isinstance(value, str):
        value = [value]
    elif isinstance(value, Mapping):
        value = chain.from_iterable(value.items())
    return tuple(str(item).strip() for item in value)


@dataclass(frozen=True)
class DataSettings:
    """Which data to load and how to read it."""

    data: str | None = None
    """fashion-mnist, mnist, cifar-10, sample, or the path of a directory of images, a table (CSV, Parquet, xlsx), a
    .npy or .npz file, or IDX files. Without it: FashionMNIST if it is on disk or can be downloaded, else the sample."""
    image_size: int | tuple[int, int] | None = None
    """Crop images about their center and resize them to this side, or to this height and width."""
    color: Literal["auto", "gray", "rgb"] = "auto"
    """Convert images to one channel or to three. With auto, a directory has three if any image in it has color."""
    background: Literal["white", "black"] = "white"
    """The background color of transparent pixels."""
    value_range: tuple[float, float] | None = None
    """The values of black and of white in an array, or in images of more than 8 bits. Values beyond are clipped."""
    layout: Layout = "auto"
    """The position of an array's channel axis. With vectors, each item is flattened and keeps its units.
    With series, an array of shape (count, T, d) keeps its shape and units, as does (count, C, H, W) with fields."""
    npz_key: str | None = None
    """The array to train on, in a .npz file that holds several."""
    label_column: str | None = None
    """A table's column of classes. `--conditional COLUMN` is short for --conditional --label-column COLUMN."""
    drop_columns: tuple[str, ...] = ()
    """A table's columns to leave out."""
    keep_columns: tuple[str, ...] = ()
    """A table's columns to keep, though they look like IDs or personal data."""
    column_types: tuple[str, ...] = ()
    """Pairs of a column and its type, instead of the inferred one: number, category, date, time or duration. A
    format may follow a colon: a number's decimal mark, or for a date dmy, mdy, ymd or a strptime format."""
    download_dir: str | None = None
    """The directory for named data sets, laid out like a torchvision root. Without it: the user's cache directory."""

    def __post_init__(self) -> None:
        self._convert_sequences()
        self._validate_choices()
        self._validate_ranges()
        self.build_column_overrides()  # raises for invalid overrides

    def _convert_sequences(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in _COLUMN_FIELDS:
                object.__setattr__(self, field.name, _convert_to_strings(value))
            elif isinstance(value, list):  # JSON decodes a tuple as a list
                object.__setattr__(self, field.name, tuple(value))

    def _validate_choices(self) -> None:
        for field in fields(self):
            if get_origin(field.type) is not Literal:
                continue
            value = getattr(self, field.name)
            choices = get_args(field.type)
            if value not in choices:
                raise DataError(f"--{field.name} takes {', '.join(choices)}, not {value!r}")

    def _validate_ranges(self) -> None:
        if self.height_width is not None and min(self.height_width) < 1:
            raise DataError(f"--image-size must be at least 1, not {self.image_size}")
        has_image_settings = self.image_size is not None or self.value_range is not None or self.color != "auto"
        if self.layout == "fields" and has_image_settings:
            raise DataError("--layout fields keeps an array as it is: drop --image-size, --value-range and --color")
        if self.value_range is not None and not 0 < self.value_range[1] - self.value_range[0] < math.inf:
            raise DataError(f"--value-range takes the value of black, then a larger one of white: {self.value_range}")

    def build_column_overrides(self) -> ColumnOverrides:
        try:
            column_types = parse_column_types(self.column_types)
            return ColumnOverrides(self.drop_columns, self.keep_columns, column_types, self.label_column)
        except TableError as error:
            raise DataError(str(error)) from error

    @property
    def has_column_overrides(self) -> bool:
        return any(getattr(self, name) for name in _COLUMN_FIELDS)

    def remove_column_overrides(self) -> "DataSettings":
        """Returns a copy that is safe to share: the overrides name columns that the model does not store."""
        return replace(self, drop_columns=(), keep_columns=(), column_types=())

    @property
    def height_width(self) -> tuple[int, int] | None:
        """`image_size` as (H, W)."""
        if isinstance(self.image_size, int):
            return self.image_size, self.image_size
        return self.image_size
