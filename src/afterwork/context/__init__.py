"""What every part of an App shares."""

import getpass
import os
from typing import Any

from afterwork.config.policy import Policies
from afterwork.config.settings import Settings
from afterwork.context.oplog import OperationalLog
from afterwork.model.clock import Clock
from afterwork.model.keyring import Keyring
from afterwork.model.signing import signer_for
from afterwork.model.text import check_name, check_reason
from afterwork.store.database import Database
from afterwork.store.journal import Operation


class Context:
    def __init__(self, settings: Settings) -> None:
        self.clock = Clock()
        self.settings = settings
        self.policies = Policies(settings.default_policy, settings.queue_policies)
        self.archival = settings.archival
        self.keyring = Keyring(settings.keys)
        self.encrypted_tasks: set[str] = set()  # with their aliases
        self.connect(settings)

    def connect(self, settings: Settings) -> None:
        """Points everything at the databases of these settings. Nothing is opened until it is used."""
        signer_for(settings.signing_key)  # refuses a bad key now, not at the first commit
        self.db = Database(settings.url, self.clock, signing_key=settings.signing_key)
        self.settings = settings
        self.log = OperationalLog(self.db)

    def keys(self, decrypt: bool) -> Keyring:
        """Without `decrypt` there are none, so that encrypted jobs stay locked."""
        return self.keyring if decrypt else Keyring()

    def operation(
        self, action: str, by: str | None, queue: str | None = None, reason: str | None = None, /, **details: Any
    ) -> Operation:
        """What the journal is to say of a change that starts now."""
        self.db.require_queue(action)
        why = None if reason is None else check_reason(reason)
        return Operation(action, actor(by), self.db.now(), queue, why, details)


def actor(by: str | None) -> str:
    """Who the journal names: the given name, or else the user of this process."""
    if by is not None:
        return check_name(by, "by")
    try:
        return getpass.getuser()
    except (KeyError, OSError, ImportError):  # containers often run under an id with no name; Windows has no ids
        return f"uid {os.getuid()}" if hasattr(os, "getuid") else "unknown user"
