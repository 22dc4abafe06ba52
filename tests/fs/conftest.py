"""Each kind of place that a remote or a save may be in, behind one interface."""

import builtins
import errno
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from saving import Lagging

from dscache.fs import client


@dataclass
class Place:
    """`names` gives the files that are truly there, and `read` one of them. `settle` lets listings catch up."""

    url: str
    names: Callable[[], list[str]]
    read: Callable[[str], bytes]
    options: dict = field(default_factory=dict)
    settle: Callable[[], None] = lambda: None
    server: object = None


def _on_disk(folder, url, **more):
    def names():
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

    folder.mkdir()
    return Place(url, names, lambda name: (folder / name).read_bytes(), **more)


def _in_driver(files, root, url, **more):
    def names():
        return sorted(name.removeprefix(f"{root}/") for name in files.find(root))

    return Place(url, names, lambda name: files.cat_file(f"{root}/{name}"), **more)


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(client, "PING_SECONDS", 60)  # On a busy machine, setting up a driver alone takes seconds.


@pytest.fixture
def drive(tmp_path):
    return _on_disk(tmp_path / "drive", str(tmp_path / "drive"))


@pytest.fixture
def mount(drive, monkeypatch):
    """A mounted bucket at its strictest: it cannot rename or link, and writes only files that are new."""

    def is_inside(path):
        return isinstance(path, str | os.PathLike) and os.path.abspath(path).startswith(drive.url)

    def refusing(call):
        def refuse(source, target, **options):
            if is_inside(target):
                raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
            return call(source, target, **options)

        return refuse

    def open_new(path, mode="r", *arguments, **options):
        if is_inside(path) and set(mode) & set("wa+") and os.path.exists(path):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        return real_open(path, mode, *arguments, **options)

    real_open = open
    monkeypatch.setattr(builtins, "open", open_new)
    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    return drive


@pytest.fixture
def lagging(monkeypatch):
    fsspec.register_implementation("lagging", Lagging, clobber=True)
    monkeypatch.setattr(Lagging, "late", ("",))
    root = f"/{uuid.uuid4().hex}"
    yield _in_driver(MemoryFileSystem(), root, f"lagging:/{root}", settle=Lagging.catch_up)
    MemoryFileSystem.store.clear()
    del MemoryFileSystem.pseudo_dirs[1:]


@pytest.fixture
def bucket(s3):
    return _in_driver(s3.files, s3.path, s3.url)


@pytest.fixture
def sftp(tmp_path):
    pytest.importorskip("paramiko")
    from sftp import LOGIN, Server

    server = Server(tmp_path / "served")
    yield _on_disk(server.folder, server.url, options=LOGIN, server=server)
    server.close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A private bucket of a mock. Every client is pointed at that, and sends no telemetry."""
    from hubs import BUCKET, TOKEN, Hub
    from huggingface_hub import HfApi, constants

    pytest.importorskip("hf_xet")
    if not hasattr(HfApi, "batch_bucket_files"):
        pytest.skip("this huggingface_hub has no buckets")
    with Hub(tmp_path) as server:
        for name, value in {"ENDPOINT": server.endpoint, "HF_HUB_DISABLE_TELEMETRY": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", server.endpoint)
        monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet-cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        options = {"endpoint": server.endpoint, "token": TOKEN}
        names, read = lambda: sorted(server.hashes), lambda name: server.contents[server.hashes[name]]
        yield Place(f"hf://buckets/{BUCKET}", names, read, options, server=server)
        server.shutdown()


@pytest.fixture(
    params=["mount", "lagging", *(pytest.param(it, marks=pytest.mark.slow) for it in ("sftp", "hub", "bucket"))]
)
def place(request):
    return request.getfixturevalue(request.param)
