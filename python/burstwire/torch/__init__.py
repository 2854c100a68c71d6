"""The `"burstwire"` backend of `torch.distributed`. torch finds it by entry point, with no import."""

try:
    import torch.distributed
except ModuleNotFoundError as error:
    error.add_note("burstwire.torch needs torch: pip install 'burstwire[torch]'")
    raise

if torch.__version__ < (2, 14):
    raise ImportError(f"burstwire's backend needs torch 2.14 or later, and this is {torch.__version__}")

from burstwire.torch._creation import create

__all__ = ["register"]


def register() -> None:
    """Make `"burstwire"` known as a backend. A program needs this only without the package's metadata."""
    torch.distributed.Backend.register_backend("burstwire", create, extended_api=True, devices=["cpu"])
