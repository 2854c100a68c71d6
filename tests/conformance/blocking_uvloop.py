"""The same as `blocking_aio`, on uvloop."""

import uvloop

from tests.conformance.blocking_aio import Face

Endpoint, Selector, connect, listen = Face(uvloop.new_event_loop).export()
