"""The token, and the credentials that ZeroMQ's own mechanisms get from it (G9)."""

import contextlib
import errno
import hashlib
import os
import secrets
import tempfile
from pathlib import Path

import zmq
from zmq.utils import z85

VARIABLE = "TRL_SHARED_TOKEN"
_USER = b"trl_shared"


class Token:
    """Its `repr` does not show it. A pickle does."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a token must be a str, not a {type(text).__name__}")
        if not text:
            raise ValueError("a token cannot be empty; leave it out to have one made")
        # One hash per use, so that a password which was overheard gives away no key.
        self._password, self._server_key, self._client_key = (
            z85.encode(hashlib.sha256(f"trl_shared {use} {text}".encode()).digest())
            for use in ("password", "server", "client")
        )

    def guard(self, server: zmq.Socket[bytes], encrypt: bool) -> None:
        if encrypt:
            server.curve_secretkey, server.curve_server = self._server_key, True
        else:
            server.plain_server = True

    def credentials(self, encrypt: bool) -> list[bytes]:
        """As ZeroMQ reports a client that has the token."""
        if encrypt:
            return [b"CURVE", z85.decode(zmq.curve_public(self._client_key))]
        return [b"PLAIN", _USER, self._password]

    def present(self, client: zmq.Socket[bytes], encrypt: bool) -> None:
        if encrypt:
            client.curve_serverkey = zmq.curve_public(self._server_key)
            client.curve_publickey = zmq.curve_public(self._client_key)
            client.curve_secretkey = self._client_key
        else:
            client.plain_username, client.plain_password = _USER, self._password


def given_token(text: str | None) -> Token | None:
    text = os.environ.get(VARIABLE) or None if text is None else text
    return None if text is None else Token(text)


def stored_token() -> Token:
    path = _file()
    try:
        with path.open() as file:
            is_private, text = not os.fstat(file.fileno()).st_mode & 0o077, file.read().strip()
        if is_private and text:
            return Token(text)
        flaw = "the token's file is empty" if is_private else "others can read the token's file"
        problem = f"{flaw}; remove it, and serve again"
    except FileNotFoundError:
        problem = f"there is no token here; pass token=, set {VARIABLE}, or copy the server's file"
    raise PermissionError(errno.EACCES, problem, str(path))


def store_token() -> Token:
    """The stored one. Of several servers that race to make it, one wins."""
    path = _file()
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    return stored_token()


def _file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "trl_shared", "token")
