"""Telling that a `Dataset` is the one that was saved last time, with no pass over its rows and one `stat` a file."""

from __future__ import annotations

from dscache.fs import contents
from dscache.fs.files import digest_json
from dscache.fs.urls import has_scheme, is_url, local_path
from dscache.save.feeds import Feed
from dscache.save.records import Saved, feature_texts
from dscache.save.split import Settings
from dscache.tables import media


def identify(feed: Feed, settings: Settings) -> str | None:
    """Equal identities mean equal shards. None where only the rows can tell, or can tell as quickly."""
    view = feed.view
    if view is None or settings.append:
        return None
    if len(view.segments) < len(view.features) and not media.holds(feed.features):
        return None
    stamps = [_joint_stamp(paths) for paths in feed.paths() if paths]
    if None in stamps:
        return None
    options = [settings.shard_bytes, feed.num_shards, settings.check_media, feature_texts(feed.features)]
    return digest_json([view.identity, stamps, options])


def outcome_digest(identity: str, saved: Saved) -> str:
    """What the cache notes after a save: that this source gave these shards."""
    return digest_json([identity, [shard.checksum for shard in saved.shards]])


def _joint_stamp(paths: list[str]) -> str | None:
    if has_scheme("\n".join(paths)):  # One search is much quicker than one for each path.
        return None if any(map(is_url, paths)) else contents.joint_stamp(list(map(local_path, paths)))
    return contents.joint_stamp(paths)
