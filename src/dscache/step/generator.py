"""The step of `from_generator`: each of its calls is one part of the generator's arguments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from dscache import keys
from dscache.display.report import Failure
from dscache.fs.files import digest_json
from dscache.options import Options
from dscache.step.recipe import describe, feature_texts
from dscache.step.sources.generator import Arguments, GeneratorSource
from dscache.step.sources.spans import Spans
from dscache.tables.view import DatasetView


@dataclass(frozen=True)
class GeneratorStep:
    function: Any
    options: Options
    source: GeneratorSource
    split: Any

    unit, rows = "part", None
    is_filter = per_row = stores_batches = False

    @classmethod
    def of(cls, function: Any, options: Options, kwargs: Arguments, split: Any) -> GeneratorStep:
        def digest(part: Arguments, number: int) -> str:
            if options.new_fingerprint:
                return digest_json(number)
            return describe(None, {"gen_kwargs": part}, replace(options, depends_on=())).recipe.key

        return cls(function, options, GeneratorSource.of(kwargs, digest), split)

    @property
    def keywords(self) -> Arguments:
        return self.source.shared

    def calls_together(self, total: int) -> int:
        return 1

    def with_source(self, source: GeneratorSource) -> GeneratorStep:
        return replace(self, source=source)

    def with_options(self, **changes: Any) -> GeneratorStep:
        return replace(self, options=replace(self.options, **changes))

    def called_rows(self, view: DatasetView) -> int:
        return 0

    def as_plain_loop(self) -> GeneratorStep:
        return self

    @property
    def calls(self) -> Spans:
        return Spans.of_runs([(0, len(self.source.digests), 1)])

    @property
    def arrangement(self) -> list[object]:
        return [self.options.writer_batch_size, self.options.use_json]

    def describe(self) -> keys.Capture:
        settings = {"generator": True, "gen_kwargs": self.source.shared, "features": feature_texts(self.options)}
        capture = describe(self.function, settings, self.options)
        capture.keywords = [name for name in self.source.kwargs if name not in self.source.shared]
        return capture

    def failure(self, position: int, error: str, path: str | None = None) -> Failure:
        return Failure(position, f"{error} (the whole of part {position})", path=path)
