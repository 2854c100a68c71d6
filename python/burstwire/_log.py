"""The `burstwire` logger. `logging` is a fifth of our import time, so it is loaded for the first message."""


def _write(level: int, message: str, *values: object, exc_info: bool = False) -> None:
    import logging

    logging.getLogger("burstwire").log(level, message, *values, exc_info=exc_info, stacklevel=3)


def info(message: str, *values: object) -> None:
    _write(20, message, *values)


def warning(message: str, *values: object) -> None:
    _write(30, message, *values)


def error(message: str, *values: object) -> None:
    _write(40, message, *values)


def exception(message: str, *values: object) -> None:
    _write(40, message, *values, exc_info=True)
