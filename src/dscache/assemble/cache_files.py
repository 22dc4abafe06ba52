"""Which of a result's files `Dataset.cache_files` lists. Other code must find there what stock's result would show."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property

import pyarrow as pa
from datasets.table import MemoryMappedTable, TableBlock

from dscache.fs.files import is_writable
from dscache.step import Step
from dscache.store import results
from dscache.store.cache import Version
from dscache.tables import hf
from dscache.tables.masked import MaskedTable
from dscache.tables.view import DatasetView


@dataclass(frozen=True)
class CacheFiles:
    """For one split. `listed` is None if stock's result would be in memory."""

    listed: set[str] | None
    version: Version | None
    fingerprint: str

    @classmethod
    def of(
        cls, step: Step, view: DatasetView | None, own: Collection[str], version: Version | None, fingerprint: str
    ) -> CacheFiles:
        """A map lists its own files. A filter lists its input's too, as stock's does."""
        of_input = {file["filename"] for file in view.dataset.cache_files} if view else set()
        if (view and not of_input) or (step.options.keep_in_memory and not step.is_filter):
            return cls(None, version, fingerprint)
        paths = set(own).difference(hf.files_of(view.dataset) if view else ())
        can_write = cache(is_writable)  # Stock steps write beside the first file.
        listed = {path for path in (paths | of_input if step.is_filter else paths) if can_write(os.path.dirname(path))}
        return cls(listed, version, fingerprint)

    def mask(self, block: MemoryMappedTable) -> TableBlock:
        return block if block.path in (self.listed or ()) else MaskedTable(block, None)

    def mask_band(self, band: list[MemoryMappedTable]) -> list[TableBlock]:
        """On disk, all rows list some file. With none, a stock step would build its whole result in memory."""
        if self.listed is not None and not any(block.path in self.listed for block in band):
            return [MaskedTable(band[0], self._stand_in), *map(self.mask, band[1:])]
        return list(map(self.mask, band))

    @cached_property
    def _stand_in(self) -> MemoryMappedTable:
        """A file of the result's own. It has a row, so that it stays mapped and clean-up sees that it is in use."""
        batch = pa.record_batch({"fingerprint": [self.fingerprint]})
        return MemoryMappedTable.from_file(str(results.write_columns(self.version, batch.schema, [batch]).path))
