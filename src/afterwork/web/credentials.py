"""Who is calling: tokens, and the login sessions that they sign."""

import hashlib
import hmac
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from afterwork.model.errors import ConfigError
from afterwork.model.text import check_bool, check_name

if TYPE_CHECKING:
    from fastapi import Request

TOKEN_VARIABLE = "AFTERWORK_WEB_TOKEN"
READ_TOKEN_VARIABLE = "AFTERWORK_WEB_READ_TOKEN"
AUDIT_TOKEN_VARIABLE = "AFTERWORK_WEB_AUDIT_TOKEN"
TOKEN_VARIABLES = (TOKEN_VARIABLE, READ_TOKEN_VARIABLE, AUDIT_TOKEN_VARIABLE)
SESSION_SECONDS = 12 * 3600
# Nothing limits guesses, so a token has to be beyond them.
SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class User:
    """`name` goes into the journal. Only an admin may change things, or see decrypted data. An auditor may export."""

    name: str
    admin: bool = False
    auditor: bool = False

    def __post_init__(self) -> None:
        check_name(self.name, "A user's name")
        check_bool(self.admin, "admin")
        check_bool(self.auditor, "auditor")

    @property
    def may_export(self) -> bool:
        return self.admin or self.auditor

    @property
    def role(self) -> str:
        return "Admin" if self.admin else "Auditor" if self.auditor else "Read-only"


Authenticate = Callable[["Request"], User | Awaitable[User | None] | None]


def same_secret(one: str, other: str) -> bool:
    """Takes the same time wherever they differ, in length too."""
    return hmac.compare_digest(_digest(one), _digest(other))


class Tokens:
    """A session is signed by the token that opened it, so any process can check it, and a new token ends it."""

    def __init__(self, admin: str | None, reader: str | None, auditor: str | None) -> None:
        given = {User("web-admin", admin=True): admin, User("web-reader"): reader}
        given[User("web-auditor", auditor=True)] = auditor
        self._tokens = {user: token.strip() for user, token in given.items() if token}
        if not all(re.fullmatch(r"[!-~]+", token) for token in self._tokens.values()):
            raise ConfigError("A web token must be ASCII with no spaces, or no Authorization header could carry it.")
        if len(set(self._tokens.values())) < len(self._tokens):
            raise ConfigError("The admin, read-only and audit tokens must differ from each other.")
        for user, token in self._tokens.items():
            if len(token) < SHORTEST_TOKEN:
                raise ConfigError(
                    f"The token of {user.name} could be guessed; it needs at least {SHORTEST_TOKEN} characters, "
                    "such as `openssl rand -hex 24` gives."
                )

    def __bool__(self) -> bool:
        return bool(self._tokens)

    def user_of(self, token: str) -> User | None:
        matches = [user for user, known in self._tokens.items() if same_secret(known, token.strip())]
        return matches[0] if matches else None

    def open_session(self, user: User, now: float) -> str:
        return self._session(user, str(int(now) + SESSION_SECONDS))

    def user_of_session(self, session: str, now: float) -> User | None:
        ends = session.partition(".")[0]
        matches = [user for user in self._tokens if same_secret(self._session(user, ends), session)]
        return matches[0] if matches and now < int(ends) else None

    def _session(self, user: User, ends: str) -> str:
        return f"{ends}.{hmac.digest(_digest(self._tokens[user]), _digest(f'{user.name}/{ends}'), 'sha256').hex()}"


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()
