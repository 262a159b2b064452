"""Reads a reference sample of any size in blocks of rows, from an array or from an iterable of chunks."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrays import Array, align_columns, convert_to_tensor, get_column_names

Chunks = Array | Iterable[Any]

_BLOCK_ROWS = 8192  # heuristic: a kernel call on this many rows takes far longer than its Python code


class ChunkLayout(NamedTuple):
    """The first chunk's properties, to which all chunks must conform."""

    batch_shape: tuple[int, ...]  # (B,), or () if the chunks have no batch dimension
    feature_shape: tuple[int, ...]
    columns: list[Any] | None
    dtype: torch.dtype
    device: torch.device


class BlockReader:
    """A context manager. Each iteration over it yields (B or 1, rows, d) blocks, whatever the sizes of the chunks.

    An iterator can be read only once, so its blocks are written to a temporary file for the later passes.
    """

    layout: ChunkLayout  # set by the first block

    def __init__(self, reference: Chunks, batched: bool) -> None:
        if _is_array(reference):
            reference = [reference]
        elif isinstance(reference, (str, bytes, dict)) or not isinstance(reference, Iterable):
            raise TypeError(f"reference must be an array or an iterable of arrays, not {type(reference).__name__}")
        self._chunks = reference
        self._batched = batched
        self._spool: IO[bytes] | None = None
        self._spooled_block_count = 0
        self.row_count: int | None = None  # set by the first complete pass

    def __enter__(self) -> "BlockReader":
        if isinstance(self._chunks, Iterator):
            self._spool = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        if self._spool is not None:
            self._spool.close()

    def __iter__(self) -> Iterator[Tensor]:
        if self._spool is not None and self.row_count is not None:
            self._spool.seek(0)
            for _ in range(self._spooled_block_count):
                yield torch.from_numpy(np.load(self._spool)).to(self.layout.device)
            return

        row_count = 0
        for block in self._read_blocks():
            row_count += block.shape[1]
            if self._spool is not None:
                np.save(self._spool, block.cpu().numpy())
                self._spooled_block_count += 1
            yield block
        if self.row_count not in (None, row_count):
            raise ValueError(
                f"reference had {self.row_count} rows on the first pass and {row_count} on the second: "
                "pass iter(reference), which is read once"
            )
        if row_count == 0:
            raise ValueError("reference is empty: it has no rows")
        self.row_count = row_count

    def _read_blocks(self) -> Iterator[Tensor]:
        slices: list[Tensor] = []
        free_rows = _BLOCK_ROWS
        for item in self._chunks:
            chunk = self._validate_chunk(item)
            chunk_rows = np.shape(chunk)[len(self.layout.batch_shape)]
            start = 0
            while start < chunk_rows:
                stop = min(start + free_rows, chunk_rows)
                slices.append(self._copy_rows(chunk, start, stop))
                free_rows -= stop - start
                start = stop
                if free_rows == 0:
                    yield torch.cat(slices, dim=1)
                    slices = []
                    free_rows = _BLOCK_ROWS
        if slices:
            yield torch.cat(slices, dim=1)

    def _validate_chunk(self, item: Any) -> Any:
        """Returns the rows of `item`. A DataLoader yields them as the first element of a list, before any labels."""
        chunk = item[0] if isinstance(item, (list, tuple)) and item else item
        if not _is_array(chunk):
            raise TypeError(
                f"each chunk of reference must be a tensor, a NumPy array or a data frame, not {type(chunk).__name__}"
            )
        shape = tuple(np.shape(chunk))
        if not shape:
            raise ValueError("reference, or each of its chunks, must have shape (rows, *features), not ()")
        row_dim = 1 if self._batched and len(shape) > 2 else 0
        batch_shape = shape[:row_dim]
        feature_shape = shape[row_dim + 1 :]
        if not hasattr(self, "layout"):
            if 0 in batch_shape + feature_shape:
                raise ValueError(f"reference is empty: its shape is {shape}")
            empty = convert_to_tensor("reference", chunk[:0])
            dtype = torch.float64 if empty.dtype == torch.float64 else torch.float32
            self.layout = ChunkLayout(batch_shape, feature_shape, get_column_names(chunk), dtype, empty.device)
        if (batch_shape, feature_shape) != (self.layout.batch_shape, self.layout.feature_shape):
            expected = ", ".join(map(str, (*self.layout.batch_shape, "rows", *self.layout.feature_shape)))
            raise ValueError(f"each chunk of reference must have the shape of the first, ({expected}), not {shape}")
        return align_columns("a later chunk", chunk, self.layout.columns, "the first chunk of reference")

    def _copy_rows(self, chunk: Any, start: int, stop: int) -> Tensor:
        """Returns (B or 1, stop − start, d). It is a copy, since an iterable may reuse its buffer."""
        layout = self.layout
        array = chunk[:, start:stop] if layout.batch_shape else chunk[start:stop]
        rows = convert_to_tensor("reference", array).detach()
        rows = rows.to(layout.device, layout.dtype, copy=True, memory_format=torch.contiguous_format)
        return rows.view(*(layout.batch_shape or (1,)), stop - start, -1)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")
