"""What every part of an App shares."""

import getpass
import os

from afterwork.config.settings import Settings
from afterwork.context.oplog import OperationalLog
from afterwork.model.instants import Clock
from afterwork.model.keyring import Keyring
from afterwork.model.text import check_name
from afterwork.store.database import Database


class Context:
    def __init__(self, settings: Settings) -> None:
        self.clock = Clock()
        self.settings = settings
        self.policies = settings.policies()
        self.archival = settings.archival
        self.keyring = Keyring(settings.keys)
        self.connect(settings)

    def connect(self, settings: Settings) -> None:
        """Points everything at the databases of these settings. Nothing is opened until it is used."""
        self.db = Database(settings.url, self.clock)
        self.settings = settings
        self.log = OperationalLog(self.db)


def actor(by: str | None) -> str:
    """Who the journal names: the given name, or else the user of this process."""
    if by is not None:
        return check_name(by, "by")
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # containers often run under an id with no name
        return f"uid {os.getuid()}"


def optional_reason(reason: str | None) -> str | None:
    return None if reason is None else check_name(str(reason).strip(), "A reason", 1000)
