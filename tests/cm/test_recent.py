from burstwire._core import Route
from burstwire.cm.recent import Recent

ROUTE = Route.ip("127.0.0.1", 7000, 0)


def test_a_note_holds_for_its_life_from_when_it_was_last_made():
    recent = Recent(10)
    recent.note(ROUTE, "first", 0)
    recent.note(ROUTE, "second", 5)
    assert [recent.get(ROUTE, now) for now in (5, 14.9, 15)] == ["second", "second", None]
    recent.forget(ROUTE)
    assert recent.get(ROUTE, 5) is None


def test_the_notes_of_past_sockets_do_not_pile_up():
    recent = Recent(10)
    for number in range(5000):
        recent.note(ROUTE.over_tcp(number), number, 0)
    assert len(recent) == 4096
    assert [recent.get(ROUTE.over_tcp(number), 0) for number in (903, 904)] == [None, 904]
    recent.note(ROUTE, "later", 11)
    assert len(recent) == 1
