"""Keeps one step in sync with the remote: it asks what is there, and uploads chunks while the step computes.

Trouble with the remote never fails a step. It becomes one note in the verdict.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from dscache.display.report import plural, size
from dscache.errors import StorageError
from dscache.fs import limits, waiting
from dscache.fs.client import RemoteError
from dscache.fs.files import writing
from dscache.progress import Progress, running
from dscache.run.modes import Mode
from dscache.store import history
from dscache.store.cache import Version
from dscache.store.format import KEY, Record, StepName
from dscache.store.remote import outline, receipts, records
from dscache.store.remote.connection import Remote
from dscache.store.remote.upload import Upload
from dscache.store.remote.version import RemoteVersion

MOST_RECORDS = 5  # Each may cost requests for its recipe.
UPLOAD_SECONDS = 1.0  # Between looks at the local folder, into which worker processes commit too.
RETRY_SECONDS = 5.0
STOPPED_SECONDS = 15.0  # How long a step that has stopped goes on uploading. A spot machine has about 30.


@dataclass(eq=False)
class Sync:
    """One run's connection to the remote. It makes requests only if the step lacks calls, or the remote may."""

    remote: Remote | None
    version: Version
    progress: Progress
    mode: Mode
    lost: set[str] = field(default_factory=set)  # The stems of the chunks that were damaged or gone.
    _listed: dict[str, RemoteVersion] = field(default_factory=dict)
    _is_in_use: bool = False
    _read_trouble: str = ""
    _write_trouble: str = ""
    _note: str = ""
    _upload: Upload | None = None
    _sent_record: float = 0.0

    # Reading.

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap requests that read. An error in the block becomes a note, and the step then asks for nothing more.

        A full local disk is raised instead, or the step would compute rows that the remote has, and then lose them.
        """
        try:
            self.progress.activity = "looking in the remote"
            with waiting.ticking(self._redraw):
                yield
        except OSError as error:
            if limits.full_disk(error):
                with writing(self.version.cache.root):
                    raise
            self._read_trouble = _cause(error)
            self._say(urgent=self.mode.writes)
        finally:
            self.progress.activity = ""

    def _redraw(self) -> None:
        if self.progress in running:
            self.progress.advance()

    def look(self, key: str, *, again: bool = False) -> RemoteVersion | None:
        """List what the remote has of a version, and fetch that version's recipe, state and check of rows."""
        remote, self._is_in_use = self.remote, True
        if remote and not self._read_trouble and (again or key not in self._listed):
            with self.reading():
                there = remote.ask(lambda: RemoteVersion.listed(remote, key))
                outline.fetch_facts(there)
                self._listed[key] = there
        found = None if self._read_trouble else self._listed.get(key)
        return found if found and found.sizes else None

    def records(self, step: StepName) -> list[Record]:
        """The runs of steps of this name on other machines, newest first. Those of this project, if there are any."""
        found: list[Record] = []
        if self.remote and self._is_in_use and not self._read_trouble:
            with self.reading():
                found = records.fetch(self.remote, step)
        return [record for record in found if record.step == step][:MOST_RECORDS] or found[:MOST_RECORDS]

    def keys(self) -> list[str]:
        if (remote := self.remote) and not self._read_trouble:
            with self.reading():
                return list(filter(KEY.fullmatch, remote.ask(lambda: remote.folders("recipes"))))
        return []

    def state(self) -> list[str]:
        """What other machines have seen the function change, if the remote has been asked."""
        there = self._listed.get(self.version.key)
        return outline.outline_of(there.remote, there.key).state() if there else []

    def known(self, key: str) -> Version:
        """The local version with this key, or else the outline of the remote's."""
        local = self.version.cache.version(key)
        there = self.look(key) if self._is_in_use and not local.exists() else None
        return outline.outline_of(there.remote, key) if there else local

    # Writing.

    @property
    def _uploads(self) -> Upload | None:
        if self._upload is None and self.remote and self._is_in_use and self.mode.uploads and not self.remote.read_only:
            self._upload = Upload(self.remote, self.version, self._listed.get(self.version.key))
        return self._upload

    @contextmanager
    def uploading(self, step: StepName) -> Iterator[None]:
        """Upload chunks on another thread while the block runs, and wait for the last ones when it ends."""
        self._is_in_use = True
        if (upload := self._uploads) is None:
            yield
            return
        ended, patience, thread = threading.Event(), STOPPED_SECONDS, None
        try:
            thread = waiting.start(self._keep_sending, upload, step, ended)
            yield
            patience = math.inf
        finally:
            ended.set()
            if thread:
                self._wait_for(thread, upload, patience)

    def _keep_sending(self, upload: Upload, step: StepName, ended: threading.Event) -> None:
        while not ended.wait(RETRY_SECONDS if self._write_trouble else UPLOAD_SECONDS) and self.progress in running:
            self._send(upload)
            self.send_record(step)
        upload.look_again()
        self._send(upload)

    def _send(self, upload: Upload) -> None:
        try:
            upload.send()
        except OSError as error:
            self._write_trouble = _cause(error)
        else:
            self._write_trouble = ""
        self._say()

    def _wait_for(self, thread: threading.Thread, upload: Upload, patience: float) -> None:
        until = self.progress.seconds + patience
        thread.join(waiting.TICK_SECONDS)
        while thread.is_alive() and self.progress.seconds < until:
            self.progress.activity = f"{size(sum(chunk.size for chunk in upload.left()))} left to upload"
            self._redraw()
            thread.join(waiting.TICK_SECONDS)
        self.progress.activity = ""
        if thread.is_alive():
            self._write_trouble = "the step was stopped before the upload had ended"
        self._say(left=upload)

    def send_the_rest(self, patience: float = math.inf) -> None:
        """Upload what was stored outside `uploading`: borrowed rows, what a check found, the end of a refresh."""
        if not self._write_trouble and self.version.exists() and (upload := self._uploads):
            self._wait_for(waiting.start(self._send, upload), upload, patience)

    def catch_up(self, step: StepName, earlier: Iterable[Version] = ()) -> None:
        """Upload all that a finished step has, whenever it was computed, and the `earlier` versions that served it."""
        if not (remote := self.remote) or not self.mode.uploads or remote.read_only:
            return
        if not (self._uploads or receipts.is_uploaded(remote, self.version)):
            self._upload = Upload(remote, self.version)
        self.send_the_rest()
        for version in earlier:
            if not self._write_trouble and not receipts.is_uploaded(remote, version):
                upload = Upload(remote, version)
                self._wait_for(waiting.start(self._send, upload), upload, math.inf)
                self._send_record(history.find(version.cache, step, version.key))

    def send_record(self, step: StepName) -> None:
        if self._upload:
            self._send_record(history.find(self.version.cache, step, self.version.key))

    def _send_record(self, record: Record | None) -> None:
        """Upload a record of the step's history. History only explains, so it is no loss if this fails."""
        if (remote := self.remote) and record and not self._write_trouble and record.time != self._sent_record:
            with suppress(RemoteError):
                remote.ask(lambda: records.send(remote, record))
                self._sent_record = record.time

    def _say(self, *, urgent: bool = False, left: Upload | None = None) -> None:
        """Bring the verdict's note about the remote up to date."""
        sentences = []
        if cause := self._read_trouble or self._write_trouble:
            sentences.append(f"The remote {self.remote} could not be used ({cause}), so this step went on locally.")
        if left and self._write_trouble:
            unsent = left.left()
            amount = f"{plural(len(unsent), 'chunk')} ({size(sum(chunk.size for chunk in unsent))})"
            sentences.append(f"Left for `dscache push`: {amount if unsent else 'what it found out about the step'}.")
        elif left and cause:
            sentences.append("Its rows have been uploaded since.")
        self._note = self.progress.revise_note(self._note, " ".join(sentences), urgent=urgent)


def _cause(error: OSError) -> str:
    if isinstance(error, RemoteError):
        return error.cause
    return str(error if isinstance(error, StorageError) else error.strerror or error).rstrip(".")
