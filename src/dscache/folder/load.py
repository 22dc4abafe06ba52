"""Loads a folder: lists its files, chooses its rows, digests their files, and builds the dataset and its report."""

from __future__ import annotations

from datasets import Dataset, DatasetDict

from dscache.display.report import LOADED, Failure, Report, Status
from dscache.errors import BadValue
from dscache.folder.account import Account
from dscache.folder.build import build
from dscache.folder.history import LoadHistory
from dscache.folder.options import FolderOptions
from dscache.folder.rows import choose_rows
from dscache.folder.scan import Changes, Scanner, changes
from dscache.progress import Progress
from dscache.store.cache import Cache


def load(
    options: FolderOptions, cache: Cache, progress: Progress, *, read_only: bool
) -> tuple[Dataset | DatasetDict, Report]:
    """Load a folder, and count how its files differ from the last load with the same arguments."""
    account = Account(options.skip)
    rows = choose_rows(options, account)
    history = LoadHistory(cache, options, rows.files())
    scanner = Scanner(options.root, rows.feature_of if options.check_media else None, rows.listed_in, account, progress)
    progress.total = len(history.names)
    listing = rows.keep_readable(scanner.listing(history.names, history.before))
    if not listing.names:
        notes = "".join(f"{note.removesuffix('.')}. " for note in account.notes)
        raise BadValue(f"No file of {options.root} could be loaded. {notes}Check the path and the files.")
    dataset = build(rows, listing)
    if not read_only:
        history.store(listing)
    return dataset, _report(progress, changes(history.before, listing), account, rows.failures())


def _report(progress: Progress, found: Changes, account: Account, failures: tuple[Failure, ...]) -> Report:
    counts = {"added": found.added, "changed": found.changed, "removed": found.removed}
    news = [f"{count:,} {word}" for word, count in counts.items() if count]
    status: Status = "hit" if not news else "partial" if found.same else "miss"
    reason = ", ".join(news) or "no change"
    return Report(
        progress.name,
        status,
        rows_reused=found.same,
        rows_computed=found.added + found.changed,
        failures=failures,
        seconds=progress.seconds,
        notes=tuple(account.notes),
        action=LOADED,
        reason=f"{reason}; {account.count:,} left out" if account.count else reason,
    )
