"""What the archive's code needs of an App."""

from afterwork.archive.tiers import Tiers
from afterwork.config.settings import Settings
from afterwork.context import Context


class ArchiveContext(Context):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.tiers = Tiers(self)
