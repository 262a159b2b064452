"""Checks that the libraries of the optional extra `tables` are installed."""

from importlib.util import find_spec

# Maps the name of each module to that of its distribution.
TABLE_LIBRARIES = {
    "pandas": "pandas",
    "pyarrow": "pyarrow",
    "chardet": "chardet",
    "python_calamine": "python-calamine",
    "xlsxwriter": "xlsxwriter",
    "scipy": "scipy",
    "sklearn": "scikit-learn",
}


class MissingLibraryError(ModuleNotFoundError, ValueError):
    """The extra `tables` is not installed. As a ValueError, the commands print it in one line with no traceback."""


def require_table_libraries() -> None:
    """Raises MissingLibraryError, with the command to run, unless all table libraries are installed. Imports none."""
    missing = [distribution for module, distribution in TABLE_LIBRARIES.items() if find_spec(module) is None]
    if missing:
        raise MissingLibraryError(
            f'tabular data needs libraries that are not installed ({", ".join(missing)}): pip install -e ".[tables]"'
        )
