"""Tells images, audio and video apart by their files' extensions."""

from __future__ import annotations

from collections.abc import Iterable

from datasets import Audio, Image, Video

from dscache.display.report import plural

FEATURES = {"image": Image, "audio": Audio, "video": Video}
_USUAL = {
    "image": "apng avif bmp dds dib fits gif heic heif icns ico j2k jfif jp2 jpe jpeg jpg jpx pbm pcx pgm png pnm ppm "
    "psd qoi sgi tga tif tiff webp xbm xpm",
    "audio": "aac ac3 aif aifc aiff amr ape au caf eac3 flac m4a m4b mka mp2 mp3 nist oga ogg opus rf64 sph voc w64 "
    "wav wave weba wma wv",
    "video": "3g2 3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv webm wmv",
}
# The loaders of `datasets` take these too. Many have other meanings, so they do not count against a usual kind.
_RARE = {
    "image": "blp bufr bw cur dcx emf eps fit flc fli ftc ftu gbr grib icb iim im j2c jpc jpf msp pcd ps pxr ras rgb "
    "rgba vda vst wmf",
    "audio": "avr htk ircam mat4 mat5 mpc2k paf pvf raw sd2 sds svx wavex wve xi",
    "video": "f4v nut ogm",
}
_KINDS = {ending: kind for table in (_USUAL, _RARE) for kind, endings in table.items() for ending in endings.split()}
_RARE_EXTENSIONS = frozenset(" ".join(_RARE.values()).split())


def extension(name: str) -> str:
    """A file's extension in lower case and without the dot. Empty if it has none."""
    _, dot, ending = name.rpartition(".")
    return ending.lower() if dot and "/" not in ending else ""


def kind_of(name: str, column: str | None = None) -> str | None:
    """The kind of media in a file, or None. With `column="audio"`, videos count as audio."""
    kind = _KINDS.get(extension(name))
    return "audio" if kind == "video" and column == "audio" else kind


def by_kind(names: Iterable[str], column: str | None) -> dict[str | None, list[str]]:
    """Group files by their kind of media, with other files under None."""
    groups: dict[str | None, list[str]] = {kind: [] for kind in (*FEATURES, None)}
    for name in names:
        groups[kind_of(name, column)].append(name)
    return {kind: members for kind, members in groups.items() if members}


def contenders(groups: dict[str | None, list[str]], column: str | None) -> dict[str, list[str]]:
    """The groups of files that a column could hold: that of the kind which `column` names, or else those of media."""
    found = {kind: names for kind, names in groups.items() if kind}
    if column in found:
        return {column: found[column]}
    usual = {kind: names for kind, names in found.items() if any(extension(n) not in _RARE_EXTENSIONS for n in names)}
    return usual or found


def describe(groups: dict[str, list[str]]) -> str:
    """Words such as "2 image files (a.png) and 1 audio file (b.wav)"."""
    return " and ".join(f"{plural(len(names), f'{kind} file')} ({names[0]})" for kind, names in groups.items())
