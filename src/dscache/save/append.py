"""What `append=True` asks of the saved dataset and of the new rows."""

from __future__ import annotations

from posixpath import join

from datasets import Value

from dscache.errors import BadValue, StorageError
from dscache.save.existing import is_damaged, splits_in
from dscache.save.places import Place
from dscache.save.records import ROOT, SPLITS, STATE, Features
from dscache.tables import hf, media, widen


def refuse_unfit_folder(place: Place, splits: list[str]) -> None:
    old = splits_in(place)
    if old and (ROOT in old) != (ROOT in splits):
        held, given = ("a Dataset", "a DatasetDict") if ROOT in old else ("a DatasetDict", "a Dataset")
        raise BadValue(f"{place} holds {held}, so {given} cannot be appended to it.")
    damaged = [join(split, STATE) for split in [ROOT, *old, *splits] if is_damaged(place, split)]
    if not old and place.read(SPLITS) is not None:
        damaged.append(SPLITS)
    if damaged:
        raise StorageError(
            f"Cannot append to {place}: its {damaged[0]} is damaged, so it is unclear which rows it holds. "
            "Restore that file, or save all the rows again without append=True."
        )


def declared(features: Features) -> Features:
    """Those that say more than their values do, as `Image` and `ClassLabel` do. New rows take them over."""
    return {name: feature for name, feature in features.items() if media.holds(feature, _says_more)}


def _says_more(feature: hf.Feature) -> bool:
    return not isinstance(feature, Value)


def joined(old: Features, new: Features) -> Features:
    """The features of a saved dataset with new rows appended."""
    if not old or not new:
        return old or new
    try:
        if old.keys() != new.keys():
            raise widen.Misfit(f"it has the columns {list(old)}, and the new rows have {list(new)}")
        both = {name: widen.widen(old[name], new[name], use_json=media.holds(old[name], widen.is_json)) for name in old}
        if lost := [name for name in declared(old) if both[name] != old[name]]:
            raise widen.Misfit(f"its column {lost[0]!r} is {old[lost[0]]}, and that of the new rows {new[lost[0]]}")
    except widen.Misfit as error:
        raise BadValue(f"Cannot append to the saved dataset: {error}. Give rows with the same features.") from None
    return both
