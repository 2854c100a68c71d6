"""Path queries to the subnet administrator of an InfiniBand fabric."""

from burstwire.sa._records import PathRecord
from burstwire.sa._resolver import NoAnswer, Resolver

__all__ = ["NoAnswer", "PathRecord", "Resolver"]
