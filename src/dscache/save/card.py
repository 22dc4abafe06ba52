"""Reads and edits a dataset card: the `README.md` whose YAML header tells `load_dataset` which files to read.

A save owns the entries for the default config, under `configs` and `dataset_info`. All else is the user's, and stays.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import datasets
import yaml

from dscache.save.format import MALFORMED, Features, Json

_DEFAULT = "default"
_SECTIONS = ("configs", "dataset_info")
_HEADER = re.compile(r"\s*---[\r\n]+(.*?)(?<=[\r\n])---(?:\r\n|\n|$)", re.DOTALL)
_SECTION = re.compile(rf"^(?:{'|'.join(_SECTIONS)}):.*\n(?:[ \t-].*\n)*", re.MULTILINE)


@dataclass(frozen=True)
class Card:
    header: str
    fields: Json  # The header, parsed.
    body: str

    @classmethod
    def parse(cls, content: bytes) -> Card:
        """Parse a card, which may be empty or have no header. Raises `ValueError` if `load_dataset` could not."""
        text = content.decode("utf-8-sig")
        header, body = (found[1], text[found.end() :]) if (found := _HEADER.match(text)) else ("", text)
        try:
            card = cls(header, yaml.safe_load(header) or {}, body)
        except yaml.YAMLError as error:
            raise ValueError(f"its header is no valid YAML ({' '.join(str(error).split())})") from None
        if not isinstance(card.fields, dict):
            raise ValueError("its header is no YAML mapping")
        if not all(isinstance(entry, dict) for section in _SECTIONS for entry in card._entries(section)):
            raise ValueError(f"its {' or '.join(_SECTIONS)} are malformed")
        return card

    @property
    def data_files(self) -> Any:
        """What the default config says of its files, or None if there is no such config."""
        return next((entry.get("data_files", []) for entry in self._entries("configs") if _is_default(entry)), None)

    @property
    def other_default(self) -> str | None:
        """The name of another config that is marked as the one to load."""
        return next((entry["config_name"] for entry in self._others("configs") if entry.get("default")), None)

    def with_dataset(self, data_files: list[Json], info: Json) -> bytes:
        """The card with this default config. It goes first, since `load_dataset` takes the file type from the first."""
        config, infos = {"config_name": _DEFAULT, "data_files": data_files}, self._others("dataset_info")
        described = [{"config_name": _DEFAULT, **info}, *infos] if infos else info
        return self._with({"configs": [config, *self._others("configs")], "dataset_info": described})

    def without_dataset(self) -> bytes:
        return self._with({section: others for section in _SECTIONS if (others := self._others(section))})

    def _with(self, sections: Json) -> bytes:
        """The card with other sections. The rest of the header keeps its comments and layout where that can be done."""
        fields = {**{name: value for name, value in self.fields.items() if name not in _SECTIONS}, **sections}
        header = _dump(fields)
        with suppress(yaml.YAMLError):
            edited = self.header if fields == self.fields else _SECTION.sub("", self.header) + _dump(sections)
            header = edited if yaml.safe_load(edited) == fields else header
        return (f"---\n{header}---\n{self.body}" if header else self.body).encode()

    def _entries(self, section: str) -> list[Json]:
        entries = self.fields.get(section) or []
        return entries if isinstance(entries, list) else [entries]

    def _others(self, section: str) -> list[Json]:
        return [entry for entry in self._entries(section) if not _is_default(entry)]


def _is_default(entry: Json) -> bool:
    return bool(entry.get("config_name", _DEFAULT) == _DEFAULT)


def _dump(fields: Json) -> str:
    return str(yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)) if fields else ""


def features_entry(features: Features) -> Json:
    """The features as `dataset_info` lists them. Nothing if YAML would change them, since the shards hold them too."""
    wanted, fields = datasets.Features(features), Json()
    with suppress(yaml.YAMLError, *MALFORMED):
        infos = datasets.info.DatasetInfosDict
        infos({_DEFAULT: datasets.DatasetInfo(features=wanted)}).to_dataset_card_data(fields)
        entry = {"features": fields["dataset_info"]["features"]}
        if infos.from_dataset_card_data({"dataset_info": yaml.safe_load(_dump(entry))})[_DEFAULT].features == wanted:
            return entry
    return {}
