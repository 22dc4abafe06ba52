"""Keys: what decides the result of a function, what it reads while it runs, and how to send it to a worker."""

from dscache.keys.capture import Capture, describe, fingerprint
from dscache.keys.origin import is_user_code, project_root
from dscache.keys.packing import pack
from dscache.keys.privacy import redact
from dscache.keys.reads import Read, holds, path_of, read_change, read_file, read_place
from dscache.keys.recipe import Part, Recipe, compare
from dscache.keys.unpacking import unpack
from dscache.keys.values import register_hasher
from dscache.keys.watch import observe

__all__ = [
    "Capture",
    "Part",
    "Read",
    "Recipe",
    "compare",
    "describe",
    "fingerprint",
    "holds",
    "is_user_code",
    "observe",
    "pack",
    "path_of",
    "project_root",
    "read_change",
    "read_file",
    "read_place",
    "redact",
    "register_hasher",
    "unpack",
]
