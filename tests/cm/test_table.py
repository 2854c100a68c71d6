"""The connection manager's table, alone and as two ends of a network that loses, repeats and reorders."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from burstwire.cm.table import RETRYING, TRANSITIONS, WAITING, Action, Input, State, step


def test_every_state_can_be_reached_and_left():
    def closure(start):
        seen, todo = set(), [start]
        while todo:
            if (state := todo.pop()) not in seen:
                seen.add(state)
                todo += [after for (before, _), (after, _) in TRANSITIONS.items() if before is state]
        return seen

    assert closure(State.IDLE) == set(State)
    assert all(State.IDLE in closure(state) for state in State)


def test_only_an_established_connection_waits_without_a_timer():
    timed = {state for state, event in TRANSITIONS if event is Input.TIMEOUT}
    assert timed == RETRYING | WAITING == set(State) - {State.IDLE, State.ESTABLISHED}


@pytest.mark.parametrize("state", sorted(RETRYING, key=str))
def test_a_state_that_retries_resends_and_can_give_up(state):
    after, actions = step(state, Input.TIMEOUT)
    assert after is state
    assert actions
    assert step(state, Input.GIVE_UP)[0] not in RETRYING


@pytest.mark.parametrize(
    ("state", "event", "answer"),
    [
        (State.REP_SENT, Input.REQ, Action.SEND_REP),
        (State.REJ_SENT, Input.REQ, Action.SEND_REJ),
        (State.ESTABLISHED, Input.REP, Action.SEND_RTU),
        (State.TIME_WAIT, Input.DREQ, Action.SEND_DREP),
        (State.IDLE, Input.DREQ, Action.SEND_DREP),
    ],
)
def test_a_repeated_message_gets_its_answer_again(state, event, answer):
    assert step(state, event) == (state, (answer,))


@given(st.sampled_from([Input.CONNECT, Input.ACCEPT]), st.lists(st.sampled_from(Input), max_size=40))
def test_a_handshake_has_one_outcome_whatever_comes(first, events):
    state, outcomes = step(State.IDLE, first)[0], []
    for event in events:
        state, actions = step(state, event)
        outcomes += [action for action in actions if action in (Action.ESTABLISH, Action.ABANDON)]
        if Action.DISCONNECT in actions:
            assert outcomes == [Action.ESTABLISH]
        if state is State.IDLE:
            break
    assert len(outcomes) == (0 if state in RETRYING - {State.DREQ_SENT} else 1)


class End:
    def __init__(self):
        self.state = State.IDLE
        self.inbox = []
        self.done = Counter()
        self.closed = False


class TwoEnds(RuleBasedStateMachine):
    """A copy of a message can arrive at any later time, short of the end of the time-wait."""

    sides = st.sampled_from(["client", "server"])

    @initialize(accepts=st.booleans())
    def connect(self, accepts):
        self.client, self.server = End(), End()
        self.accepts, self.requests = accepts, 0
        self.feed(self.client, Input.CONNECT)

    def feed(self, end, event):
        if end is self.server and end.state is State.IDLE and event is Input.REQ:
            self.requests += 1
            event = Input.ACCEPT if self.accepts else Input.REFUSE
        end.state, actions = step(end.state, event)
        end.done.update(actions)
        other = self.server if end is self.client else self.client
        other.inbox += [Input[action.name[5:]] for action in actions if action.name.startswith("SEND_")]

    @rule(side=sides, index=st.integers(0, 50), fate=st.sampled_from(["deliver", "copy", "lose"]))
    def carry(self, side, index, fate):
        end = getattr(self, side)
        if end.inbox:
            event = end.inbox[index % len(end.inbox)]
            if fate != "copy":
                del end.inbox[index % len(end.inbox)]
            if fate != "lose":
                self.feed(end, event)

    @rule(side=sides, event=st.sampled_from([Input.TIMEOUT] * 5 + [Input.GIVE_UP]))
    def timer(self, side, event):
        if (end := getattr(self, side)).state in RETRYING:
            self.feed(end, event)

    @precondition(lambda self: self.client.done[Action.ESTABLISH])
    @rule(side=sides)
    def close(self, side):
        if (end := getattr(self, side)).done[Action.ESTABLISH] and not end.closed:
            end.closed = True
            self.feed(end, Input.CLOSE)

    @invariant()
    def at_most_one_connection(self):
        assert self.requests <= 1
        for end in self.client, self.server:
            assert end.done[Action.ESTABLISH] + end.done[Action.ABANDON] <= 1
        assert self.server.done[Action.ESTABLISH] <= self.client.done[Action.ESTABLISH] <= self.accepts

    @invariant()
    def nobody_is_disconnected_without_a_close(self):
        assert self.client.done[Action.DISCONNECT] <= self.server.closed
        assert self.server.done[Action.DISCONNECT] <= self.client.closed

    def teardown(self):
        """Once the network heals, the retries end by themselves, and the two ends agree."""
        if not hasattr(self, "client"):
            return
        ends = self.client, self.server
        gave_up = any(end.done[Action.ABANDON] or end.closed for end in ends)
        for turn in range(7):
            # A client that has given its DREQ up is silent for the time-wait, and then refuses the REP.
            if turn == 5 and self.client.state is State.TIME_WAIT:
                self.feed(self.client, Input.TIMEOUT)
            for end in ends:
                if end.state in RETRYING:
                    self.feed(end, Input.TIMEOUT)
                while end.inbox:
                    self.feed(end, end.inbox.pop(0))
        self.at_most_one_connection()
        assert not {end.state for end in ends} & RETRYING
        if self.accepts and not gave_up:
            assert self.client.state is self.server.state is State.ESTABLISHED


def test_a_listener_that_missed_both_the_rtu_and_every_dreq_stops_repeating_itself():
    pair = TwoEnds()
    pair.connect(accepts=True)
    for side in "server", "client":
        pair.carry(side=side, index=0, fate="deliver")
    pair.close(side="client")
    pair.timer(side="client", event=Input.GIVE_UP)
    pair.server.inbox.clear()
    pair.teardown()
    assert (pair.server.state, pair.server.done[Action.ABANDON]) == (State.TIME_WAIT, 1)


TestTwoEnds = TwoEnds.TestCase
TestTwoEnds.settings = settings(max_examples=300, stateful_step_count=30, deadline=None)
