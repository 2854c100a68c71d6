"""The `burstwire` logger. `logging` is a fifth of our import time, so it is loaded for the first message."""

#: The child logger that names each client which a listener turns away.
REFUSALS = "burstwire.refusals"


def _write(level: int, message: str, *values: object, exc_info: bool = False, to: str = "burstwire") -> None:
    try:
        import logging
    except (OSError, ImportError, MemoryError):
        return  # The process has run out of something, and the caller still has to deal with that.
    logging.getLogger(to).log(level, message, *values, exc_info=exc_info, stacklevel=3)


def info(message: str, *values: object) -> None:
    _write(20, message, *values)


def refusal(client: object, why: str) -> None:
    _write(20, "refused %s: %s", client, why, to=REFUSALS)


def warning(message: str, *values: object) -> None:
    _write(30, message, *values)


def error(message: str, *values: object) -> None:
    _write(40, message, *values)


def exception(message: str, *values: object) -> None:
    _write(40, message, *values, exc_info=True)
