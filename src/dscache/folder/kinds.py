"""Which files are wanted: images, audio or video, by their extensions and the user's patterns."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from datasets import Audio, Image, Video
from fsspec.utils import glob_translate

from dscache.display.report import plural
from dscache.errors import BadValue

FEATURES = {"image": Image, "audio": Audio, "video": Video}
_EXTENSIONS = {
    "image": "apng avif bmp dds dib fits gif heic heif icns ico j2k jfif jp2 jpe jpeg jpg jpx pbm pcx pgm png pnm ppm "
    "psd qoi sgi tga tif tiff webp xbm xpm",
    "audio": "aac ac3 aif aifc aiff amr ape au caf eac3 flac m4a m4b mka mp2 mp3 nist oga ogg opus rf64 sph voc w64 "
    "wav wave weba wma wv",
    "video": "3g2 3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv webm wmv",
}
_KINDS = {extension: kind for kind, extensions in _EXTENSIONS.items() for extension in extensions.split()}


def matcher(patterns: Sequence[str]) -> re.Pattern[str]:
    """As in `.gitignore`, a pattern without a `/` matches at any depth."""
    return re.compile("|".join(map(_expression, patterns)))


def _expression(pattern: str) -> str:
    glob = pattern.replace("\\", "/")
    glob = glob.removeprefix("./") if "/" in glob else f"**/{glob}"
    glob = re.sub(r"(?<=\.)\w+$", lambda ending: "".join(f"[{c.lower()}{c.upper()}]" for c in ending[0]), glob)
    try:
        return str(glob_translate(glob))
    except ValueError as error:
        raise BadValue(f'The pattern {pattern!r} is not a glob ({error}). Write it like "cats/**/*.jpg".') from None


def by_kind(names: Sequence[str], column: str | None) -> dict[str | None, list[str]]:
    """Files that are no media come under None. Recordings often have a video's extension, which `column` settles."""
    kinds: dict[str, str] = _KINDS
    if column == "audio":
        kinds = {extension: "audio" if kind == "video" else kind for extension, kind in _KINDS.items()}
    groups: dict[str | None, list[str]] = {kind: [] for kind in (*FEATURES, None)}
    for name in names:
        _, dot, extension = name.rpartition(".")
        groups[kinds.get(extension.lower()) if dot else None].append(name)
    return {kind: members for kind, members in groups.items() if members}


def only_kind(groups: dict[str | None, list[str]], column: str | None, root: str) -> str | None:
    """The one kind of media among some files, or the one that the column is named after."""
    found = {kind: names for kind, names in groups.items() if kind}
    if column in found:
        return column
    if len(found) > 1:
        held = " and ".join(f"{plural(len(names), f'{kind} file')} ({names[0]})" for kind, names in found.items())
        example = _pattern_for(max(found.values(), key=len))
        raise BadValue(f"{root} holds {held}, and a column holds one kind. Choose it, as with pattern={example}.")
    return next(iter(found), None)


def _pattern_for(names: Collection[str]) -> str:
    patterns = sorted({f"*.{name.rpartition('.')[2].lower()}" for name in names})
    return repr(patterns[0] if len(patterns) == 1 else patterns)
