"""From a folder to a dataset and its verdict."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

from dscache.display.report import LOADED, Failure, Report, Status
from dscache.errors import BadValue
from dscache.folder import kinds, layout, metadata, rows, walk
from dscache.folder.account import Account
from dscache.folder.choose import choose
from dscache.folder.survey import Changes, Survey, changes
from dscache.progress import Progress
from dscache.store.folders import Listing


@dataclass(frozen=True)
class Request:
    """The arguments of `from_folder`, checked."""

    root: str
    patterns: tuple[str, ...]
    column: str | None
    labels: bool | None
    splits: bool | None
    metadata: Any
    skip: bool
    check_media: bool


@dataclass(frozen=True)
class Loaded:
    dataset: Dataset | DatasetDict
    listing: Listing
    report: Report


def load(request: Request, before: Listing | None, progress: Progress) -> Loaded:
    root, account = request.root, Account(request.skip)
    everything = walk.files_under(root, account)
    described = metadata.read(root, everything, request.metadata, account)
    choice = choose(root, everything, request.patterns, request.column, described, account)
    splits = layout.find_splits(choice.names, request.splits, root) if choice.names else {}
    names = layout.inside_splits(choice.names, account) if splits else choice.names

    feature, progress.total = kinds.FEATURES[choice.kind](), len(names)
    survey = Survey(root, feature if request.check_media else None, described, account, progress)
    listing = survey.listing(names, before)
    if not listing.names:
        raise BadValue(f"No file of {root} could be loaded. {'. '.join(account.notes)}. Check the path and the files.")

    wants_labels = False if described and request.labels is None else request.labels
    labels = layout.find_labels(listing.names, wants_labels, bool(splits), account)
    columns = rows.columns_of(root, listing.names, (request.column or choice.kind, feature), labels, described)
    report = _report(progress, changes(before, listing), account, _failures(root, names, account))
    return Loaded(rows.dataset_of(columns, listing, splits), listing, report)


def _failures(root: str, names: list[str], account: Account) -> tuple[Failure, ...]:
    """Each has the row that it would have had, in the folder as a whole, if no file had failed."""
    wanted = sorted({*names, *account.failures}) if account.failures else []
    failed = ((row, name) for row, name in enumerate(wanted) if name in account.failures)
    return tuple(Failure(row, account.failures[name], path=str(Path(root, name))) for row, name in failed)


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
