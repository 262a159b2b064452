"""The suffixes of table files."""

from pathlib import PurePath

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def has_suffix(path: str | PurePath, suffixes: tuple[str, ...]) -> bool:
    return str(path).lower().endswith(suffixes)


def is_table_file(path: str | PurePath) -> bool:
    return has_suffix(path, TEXT_SUFFIXES + PARQUET_SUFFIXES + WORKBOOK_SUFFIXES)
