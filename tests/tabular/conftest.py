import pytest


@pytest.fixture
def write_table(tmp_path):
    """Writes text to a file. The default name has characters that a glob pattern would interpret."""

    def write_file(text, encoding="utf-8", name="table [1].csv"):
        path = tmp_path / name
        path.write_bytes(text.encode(encoding))
        return path

    return write_file
