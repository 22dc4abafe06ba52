"""A step whose calls are the parts of a generator."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from dscache import keys
from dscache.files import digest_json
from dscache.options import Options
from dscache.report import Failure
from dscache.sources.generator import Arguments, GeneratorSource
from dscache.sources.spans import Spans
from dscache.step.recipe import describe, feature_texts


@dataclass(frozen=True)
class GeneratorStep:
    function: Any
    options: Options
    source: GeneratorSource
    split: Any

    rows = None  # Nobody knows them in advance.

    @classmethod
    def of(cls, function: Any, options: Options, kwargs: Arguments, split: Any) -> GeneratorStep:
        def digest(part: Arguments, number: int) -> str:
            if options.new_fingerprint:
                return digest_json(number)
            return describe(None, {"gen_kwargs": part}, replace(options, depends_on=())).recipe.key

        return cls(function, options, GeneratorSource.of(kwargs, digest), split)

    @property
    def calls(self) -> Spans:
        return Spans.of_runs([(0, len(self.source.digests), 1)])

    @property
    def arrangement(self) -> list[object]:
        """The options that shape the result without touching a call."""
        return [self.options.writer_batch_size, self.options.use_json]

    def describe(self) -> keys.Capture:
        settings = {"generator": True, "gen_kwargs": self.source.shared, "features": feature_texts(self.options)}
        return describe(self.function, settings, self.options)

    def failure(self, position: int, error: str, path: str | None = None) -> Failure:
        return Failure(position, f"{error} (the whole of part {position})", path=path)
