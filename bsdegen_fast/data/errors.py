"""The exceptions that invalid data raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class DataError(ValueError):
    """Invalid data. The message is one line that names the file and the cause, which commands print as it is."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_unprintable(message))


class AmbiguousRangeError(DataError):
    """The values of black and white cannot be inferred."""


class NoTestSplitError(DataError):
    """The data is valid, but has no test split."""


def escape_unprintable(text: str) -> str:
    """Escapes line breaks, control codes and undecodable bytes, all of which a file name may contain."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def get_error_message(error: BaseException) -> str:
    """Returns the message of `error`, without the error number and the path that an OSError adds."""
    message = getattr(error, "strerror", None) or getattr(error, "reason", None) or error
    return str(message) or type(error).__name__


@contextmanager
def wrap_read_errors(path: object) -> Iterator[None]:
    """Converts any exception in the block to a DataError that names `path`."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # decoders raise many unrelated exception types for corrupt files
        raise DataError(f"{path}: cannot be read: {get_error_message(error)}") from error
