"""Where a database is, as far as it can tell. That is how a copy of it knows that it is one."""

from msgspec import Struct

_MOST_ADDRESSES = 16


class Place(Struct, frozen=True):
    """Each part is a digest. A restart or a failover keeps the address, and a new route keeps the instance."""

    lineage: str  # what replicas share, and a restored dump does not
    instance: str  # the running server, or the file
    addresses: tuple[str, ...]  # how processes have reached it

    def continues(self, known: "Place") -> bool:
        same = self.instance == known.instance or not set(self.addresses).isdisjoint(known.addresses)
        return same and self.lineage == known.lineage

    def joined(self, known: "Place") -> "Place":
        addresses = tuple(dict.fromkeys([*known.addresses, *self.addresses]))
        return Place(self.lineage, self.instance, addresses[-_MOST_ADDRESSES:])
