"""The exceptions that an invalid table raises. Their messages name the cause, and the caller adds the path."""


class TableError(ValueError):
    """The table cannot be read or written as it is."""


class AmbiguousFormatError(TableError):
    """Several formats accept a column's text, and give different values."""

    def __init__(self, cause: str, column_types: tuple[str, ...], default_format: str = "") -> None:
        """`column_types` are the --column-types values that resolve it. `default_format` is a safe format, if any."""
        super().__init__(cause)
        self.column_types = column_types
        self.default_format = default_format
