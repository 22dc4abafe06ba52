"""Says why each file that no row wants is left out, and names the argument that would take it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from dscache.folder import sidecars
from dscache.folder.account import ANOTHER_KIND, NO_OWNER, NOT_LISTED, NOT_MATCHED, Account
from dscache.folder.kinds import by_kind
from dscache.folder.metadata import TABLE_SUFFIXES
from dscache.folder.options import FolderOptions


def record(options: FolderOptions, kind: str, unused: list[str], claimed: Collection[str], account: Account) -> None:
    """Record the reason for each of the `unused` files. `claimed` are those that lie where a sidecar would."""
    groups = by_kind((name for name in unused if name not in claimed), options.column)
    of_the_kind = groups.pop(kind, [])
    account.leave_out(NOT_MATCHED, (name for name in of_the_kind if not options.matches(name)))
    account.leave_out(ANOTHER_KIND, (name for group in groups.values() for name in group))
    account.leave_out(NOT_LISTED, filter(options.matches, of_the_kind))
    account.leave_out(NO_OWNER, (name for name in unused if name in claimed))


def advise(options: FolderOptions, loaded: Sequence[str], listed: Collection[str] | None, account: Account) -> None:
    """Add a note for each argument that would load files which look as if they belong to the dataset.

    `listed` are the files that the metadata names, if there is metadata.
    """
    others = account.left_out.get(ANOTHER_KIND, [])
    if beside := sidecars.suggestion(loaded, [*others, *account.left_out.get(NOT_LISTED, [])]):
        account.remarks.append(f"To load the files that lie beside each one, pass sidecars={beside}.")
    if listed is None:
        table = next((name for name in others if name.lower().endswith(TABLE_SUFFIXES)), None)
        if table and not beside and options.metadata is None:
            account.remarks.append(
                f"To take columns from a table, pass metadata={table!r}, with file_column= if needed."
            )
    elif name := next((name for name in others if name in listed), None):
        account.remarks.append(
            f'The metadata lists {name}. To load such files, pass column="image", "audio" or "video".'
        )
