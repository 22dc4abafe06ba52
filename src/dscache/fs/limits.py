"""Tells from an error, or from a trial, what a file system cannot do: take more bytes, or rename a file."""

from __future__ import annotations

import errno
import os
import sys
from pathlib import Path

from dscache.fs.files import removed_after, temporary_in

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# What mounted buckets answer to a rename. An SFTP server's error has no number. On Windows, EACCES means "in use".
_NO_RENAME = {None, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EEXIST}
_NO_RENAME |= set() if sys.platform == "win32" else {errno.EACCES}


def full_disk(error: BaseException) -> OSError | None:
    """The error of a full disk, if that is what this one says. Native code may give it only in words."""
    for code in _FULL:
        if getattr(error, "errno", None) == code or f"{os.strerror(code)} (os error {code})" in str(error):
            return OSError(code, os.strerror(code))
    return None


def is_refused_rename(error: OSError) -> bool:
    return error.errno in _NO_RENAME


def can_rename_in(folder: Path) -> bool:
    """Whether one file can be renamed over another in a folder, which need not exist yet. True if none can be made."""
    existing = next(filter(os.path.isdir, [folder, *folder.parents]), folder)
    try:
        with removed_after(temporary_in(existing)) as one, removed_after(temporary_in(existing)) as other:
            one.write_bytes(b"")
            other.write_bytes(b"")
            try:
                os.replace(one, other)
            except OSError as error:
                return not is_refused_rename(error)
    except OSError:
        pass
    return True
