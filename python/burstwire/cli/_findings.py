"""What a check of `burstwire doctor` comes to."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    #: A note needs no action on most hosts, a warning costs speed or safety, and an error stops messages.
    status: Literal["ok", "note", "warning", "error"]
    summary: str
    #: What to do. Every warning and error has some.
    advice: str | None = None
