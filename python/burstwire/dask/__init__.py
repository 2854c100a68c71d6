"""The `burstwire://` scheme of Dask. Dask finds it by entry point, so programs need not import it."""

try:
    import distributed  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("burstwire.dask needs Dask: pip install 'burstwire[dask]'")
    raise

from burstwire.dask._backend import BurstwireBackend

__all__ = ["BurstwireBackend"]
