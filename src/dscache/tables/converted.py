"""Texts that have gone to Arrow ahead of their column, and still read as the list that they were."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa


class Converted(Sequence[Any]):
    """Unlike an Arrow array that a function returns, these come with no type that the result must keep."""

    def __init__(self, pieces: pa.ChunkedArray) -> None:
        self.pieces = pieces

    @classmethod
    def joined(cls, parts: list[Any]) -> Converted | None:
        """None unless all the parts are converted, and to one type."""
        if not all(type(part) is cls and part.pieces.type == parts[0].pieces.type for part in parts):
            return None
        return cls(pa.chunked_array([piece for part in parts for piece in part.pieces.chunks], parts[0].pieces.type))

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, place: Any) -> Any:
        return Converted(self.pieces[place]) if isinstance(place, slice) else self.pieces[place].as_py()

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(piece.to_pylist() for piece in self.pieces.chunks)
