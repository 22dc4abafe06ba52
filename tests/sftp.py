"""An SFTP server on loopback, which serves one folder."""

import os
import socket
import threading
from contextlib import suppress
from functools import wraps

import paramiko

LOGIN = {"username": "tests", "password": "made-up-word", "allow_agent": False, "look_for_keys": False}


class Server:
    """`sessions` has every connection that was ever made."""

    def __init__(self, folder):
        self.folder, self.sessions, self.renames = folder, [], True
        self._listener, self._key = socket.create_server(("127.0.0.1", 0)), paramiko.ECDSAKey.generate()
        self.url = f"sftp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def open_sessions(self):
        return [session for session in self.sessions if session.is_active()]

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for part in (self._listener, *self.sessions):
            part.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.sessions.append(session := paramiko.Transport(connection))
                session.add_server_key(self._key)
                session.set_subsystem_handler("sftp", paramiko.SFTPServer, _Folder, self)
                session.start_server(threading.Event(), _Door())


class _Door(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == LOGIN["password"] else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


def _request(method):
    """Give a method its path inside the served folder, and turn its outcome into a status."""

    @wraps(method)
    def answer(self, path, *arguments):
        try:
            result = method(self, self.inside(path), *arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return answer


class _File(paramiko.SFTPHandle):
    def stat(self):
        return paramiko.SFTPAttributes.from_stat(os.fstat(self.readfile.fileno()))


class _Folder(paramiko.SFTPServerInterface):
    def __init__(self, _, server):
        self._server = server

    def inside(self, path):
        return self._server.folder / os.path.normpath(f"/{path}").lstrip("/\\")

    @_request
    def stat(self, path):
        return paramiko.SFTPAttributes.from_stat(path.stat())

    @_request
    def list_folder(self, path):
        entries = []
        for name in os.listdir(path):
            with suppress(FileNotFoundError):
                entries.append(paramiko.SFTPAttributes.from_stat((path / name).stat(), name))
        return entries

    @_request
    def open(self, path, flags, _):
        file = _File(flags)
        file.readfile = file.writefile = path.open("wb" if flags & (os.O_WRONLY | os.O_RDWR) else "rb")
        return file

    @_request
    def posix_rename(self, path, target):
        return os.replace(path, self.inside(target)) if self._server.renames else paramiko.SFTP_OP_UNSUPPORTED

    lstat = stat
    mkdir = _request(lambda _, path, __: path.mkdir())
    rmdir = _request(lambda _, path: path.rmdir())
    remove = _request(lambda _, path: path.unlink())
