"""Every transition of a connection, in one table. No I/O and no clock."""

from enum import Enum, auto


class _Name(Enum):
    # Enum's own hash is a Python function, and the table is read many times in each handshake.
    __hash__ = object.__hash__


class State(_Name):
    IDLE = auto()
    REQ_SENT = auto()
    #: The client has its reply, and probes the best transport before it chooses that.
    PROBING = auto()
    REP_SENT = auto()
    #: Remembered, so that a repeated REQ does not raise the request a second time.
    REJ_SENT = auto()
    ESTABLISHED = auto()
    DREQ_SENT = auto()
    #: Outlasts the cookie of the first REQ, so that no late copy opens a second connection.
    TIME_WAIT = auto()


class Input(_Name):
    # From this side.
    CONNECT = auto()
    ACCEPT = auto()
    REFUSE = auto()
    CLOSE = auto()
    #: The data path found the peer dead, so there is nobody to tell.
    LOST = auto()
    TIMEOUT = auto()
    #: The retries or the caller's time ran out, the peer's port is gone, or no transport is left.
    GIVE_UP = auto()
    #: The probed transport does not reach the peer, and the next one needs no probe.
    FALL_BACK = auto()
    # From the peer.
    REQ = auto()
    CHALLENGE = auto()
    REP = auto()
    #: A reply whose best transport has yet to be shown to work.
    UNPROVED_REP = auto()
    #: A reply with a wrong proof of the secret, or with no transport that works.
    UNUSABLE_REP = auto()
    PROBE = auto()
    #: The answer to a probe, by the route that was probed.
    ECHO = auto()
    #: Also data, or any other sign of the client's choice, that overtakes the RTU.
    RTU = auto()
    REJ = auto()
    DREQ = auto()
    DREP = auto()


class Action(_Name):
    SEND_REQ = auto()
    SEND_REP = auto()
    SEND_PROBE = auto()
    SEND_ECHO = auto()
    SEND_RTU = auto()
    SEND_REJ = auto()
    SEND_DREQ = auto()
    SEND_DREP = auto()
    #: The client takes the best transport that is left. Nothing else decides a connection's path.
    CHOOSE = auto()
    #: The listener takes the transport that the client chose.
    OBEY = auto()
    #: From now on, tell a client that asks again that the listener has stopped waiting for it.
    WITHDRAW = auto()
    #: Hand the connection to the caller or the listener.
    ESTABLISH = auto()
    #: Free what the handshake had set up, and tell the caller if there is one.
    ABANDON = auto()
    #: Tell the connection that its peer has gone.
    DISCONNECT = auto()


S, In, A = State, Input, Action

TRANSITIONS: dict[tuple[State, Input], tuple[State, tuple[Action, ...]]] = {
    (S.IDLE, In.CONNECT): (S.REQ_SENT, (A.SEND_REQ,)),
    (S.IDLE, In.ACCEPT): (S.REP_SENT, (A.SEND_REP,)),
    (S.IDLE, In.REFUSE): (S.REJ_SENT, (A.SEND_REJ,)),
    (S.IDLE, In.REP): (S.IDLE, (A.SEND_REJ,)),
    (S.IDLE, In.DREQ): (S.IDLE, (A.SEND_DREP,)),
    (S.REQ_SENT, In.TIMEOUT): (S.REQ_SENT, (A.SEND_REQ,)),
    (S.REQ_SENT, In.CHALLENGE): (S.REQ_SENT, (A.SEND_REQ,)),
    (S.REQ_SENT, In.REP): (S.ESTABLISHED, (A.CHOOSE, A.SEND_RTU, A.ESTABLISH)),
    (S.REQ_SENT, In.REJ): (S.IDLE, (A.ABANDON,)),
    (S.REQ_SENT, In.GIVE_UP): (S.IDLE, (A.ABANDON,)),
    (S.REQ_SENT, In.UNPROVED_REP): (S.PROBING, (A.SEND_PROBE,)),
    (S.REQ_SENT, In.UNUSABLE_REP): (S.IDLE, (A.SEND_REJ, A.ABANDON)),
    (S.PROBING, In.TIMEOUT): (S.PROBING, (A.SEND_PROBE,)),
    (S.PROBING, In.ECHO): (S.ESTABLISHED, (A.CHOOSE, A.SEND_RTU, A.ESTABLISH)),
    (S.PROBING, In.FALL_BACK): (S.ESTABLISHED, (A.CHOOSE, A.SEND_RTU, A.ESTABLISH)),
    (S.PROBING, In.GIVE_UP): (S.IDLE, (A.SEND_REJ, A.ABANDON)),
    (S.REP_SENT, In.PROBE): (S.REP_SENT, (A.SEND_ECHO,)),
    (S.REP_SENT, In.TIMEOUT): (S.REP_SENT, (A.SEND_REP,)),
    (S.REP_SENT, In.REQ): (S.REP_SENT, (A.SEND_REP,)),
    (S.REP_SENT, In.RTU): (S.ESTABLISHED, (A.OBEY, A.ESTABLISH)),
    (S.REP_SENT, In.DREQ): (S.TIME_WAIT, (A.OBEY, A.ESTABLISH, A.DISCONNECT, A.SEND_DREP)),
    (S.REP_SENT, In.REJ): (S.TIME_WAIT, (A.ABANDON,)),
    (S.REP_SENT, In.GIVE_UP): (S.REJ_SENT, (A.WITHDRAW, A.ABANDON)),
    (S.REJ_SENT, In.REQ): (S.REJ_SENT, (A.SEND_REJ,)),
    (S.REJ_SENT, In.DREQ): (S.REJ_SENT, (A.SEND_DREP,)),
    (S.REJ_SENT, In.TIMEOUT): (S.IDLE, ()),
    (S.ESTABLISHED, In.REP): (S.ESTABLISHED, (A.SEND_RTU,)),
    (S.ESTABLISHED, In.CLOSE): (S.DREQ_SENT, (A.SEND_DREQ,)),
    (S.ESTABLISHED, In.LOST): (S.TIME_WAIT, ()),
    (S.ESTABLISHED, In.DREQ): (S.TIME_WAIT, (A.DISCONNECT, A.SEND_DREP)),
    (S.DREQ_SENT, In.TIMEOUT): (S.DREQ_SENT, (A.SEND_DREQ,)),
    (S.DREQ_SENT, In.REP): (S.DREQ_SENT, (A.SEND_DREQ,)),
    (S.DREQ_SENT, In.DREQ): (S.TIME_WAIT, (A.SEND_DREP,)),
    (S.DREQ_SENT, In.DREP): (S.TIME_WAIT, ()),
    (S.DREQ_SENT, In.GIVE_UP): (S.TIME_WAIT, ()),
    (S.TIME_WAIT, In.DREQ): (S.TIME_WAIT, (A.SEND_DREP,)),
    (S.TIME_WAIT, In.TIMEOUT): (S.IDLE, ()),
}

#: These resend with backoff. The others that have a TIMEOUT only wait, once.
RETRYING = frozenset({S.REQ_SENT, S.PROBING, S.REP_SENT, S.DREQ_SENT})
WAITING = frozenset({S.REJ_SENT, S.TIME_WAIT})
#: A call of `connect` waits for these to end.
DIALLING = frozenset({S.REQ_SENT, S.PROBING})


def step(state: State, event: Input) -> tuple[State, tuple[Action, ...]]:
    """The next state and what to do. What is not listed is stale or repeated, and changes nothing."""
    return TRANSITIONS.get((state, event), (state, ()))
