"""What sets `hf://` apart from other stores: buckets take many small objects, and repositories do not."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

PROTOCOL = "hf"
BUCKET_PARTS = 3  # Of the path `buckets/NAMESPACE/NAME`.
REPOSITORY = (
    "it is a repository, where each file would take a commit, and the Hub allows only so many in an hour. "
    "Use a bucket, as in hf://buckets/NAMESPACE/NAME"
)
_counting = threading.Lock()
_transfers = 0  # How many are running with the progress bars hidden.


def is_repository(url: str) -> bool:
    return any(part.startswith("hf://") and not part.startswith("hf://buckets/") for part in url.split("::"))


def knows_buckets() -> bool:
    from huggingface_hub import HfApi

    return hasattr(HfApi, "batch_bucket_files")


def is_missing(files: Any, root: str) -> bool:
    """Whether the Hub denies that there is such a bucket or repository, as it also does for another's private one.

    Its driver reports that just as it reports an empty folder.
    """
    try:
        files.resolve_path(root)
    except FileNotFoundError:
        return True
    return False


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide the bars that `huggingface_hub` shows for each object. It has only one switch, for the whole process."""
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    global _transfers
    with _counting:
        is_shown = not are_progress_bars_disabled() and constants.HF_HUB_DISABLE_PROGRESS_BARS is None
        if hides := is_shown or _transfers > 0:
            disable_progress_bars()
            _transfers += 1
    try:
        yield
    finally:
        with _counting:
            _transfers -= hides
            if hides and not _transfers:
                enable_progress_bars()
