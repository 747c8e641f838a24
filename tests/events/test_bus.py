import gc

import pytest

import orchestra
from orchestra import Event, EventBus, events


@orchestra.event("test_bus.ping")
class Ping:
    number: int = 0


@orchestra.event("test_bus.loud_ping")
class LoudPing(Ping):
    pass


@orchestra.event("test_bus.pong")
class Pong:
    number: int = 0


@pytest.fixture
def bus():
    return EventBus()


@pytest.fixture
def seen():
    return []


def test_handlers_run_in_the_order_of_subscription_whatever_type_they_named(bus, seen):
    for index, event_type in enumerate([Ping, Event, LoudPing] * 10):
        bus.subscribe(event_type, lambda _, index=index: seen.append(index))
    bus.publish(LoudPing())
    assert seen == list(range(30))


STEP, DATA = events.StepBegan(step=1), events.DataEpochBegan(index=0)


@pytest.mark.parametrize(
    ("event_type", "expected"),
    [
        (Event, [Ping(), LoudPing(), Pong(), STEP, DATA]),
        (Ping, [Ping(), LoudPing()]),
        (LoudPing, [LoudPing()]),
        (events.TrainingEvent, [STEP]),
        (events.DataEvent, [DATA]),
    ],
)
def test_a_subscriber_gets_its_type_and_the_subtypes(bus, seen, event_type, expected):
    bus.subscribe(event_type, seen.append)
    for event in Ping(), LoudPing(), Pong(), STEP, DATA:
        bus.publish(event)
    assert seen == expected


def test_buses_are_separate(bus, seen):
    bus.subscribe(Ping, seen.append)
    EventBus().publish(Ping(1))
    bus.publish(Ping(2))
    assert seen == [Ping(2)]


def test_a_late_subscriber_gets_types_that_were_published_before(bus, seen):
    bus.publish(Ping(1))
    bus.subscribe(Event, seen.append)
    bus.publish(Ping(2))
    assert seen == [Ping(2)]


def test_remove_ends_one_subscription_and_can_be_repeated(bus, seen):
    first, second = bus.subscribe(Ping, seen.append), bus.subscribe(Ping, seen.append)
    for number, handle in enumerate([first, first, second, second]):
        bus.publish(Ping(number))
        handle.remove()
    assert seen == [Ping(0), Ping(0), Ping(1), Ping(2)]


def test_the_bus_keeps_its_handlers_alive(bus, seen):
    class Listener:
        def hear(self, event):
            seen.append("method")

    bus.subscribe(Ping, Listener().hear)
    bus.subscribe(Ping, lambda _: seen.append("lambda"))
    gc.collect()
    bus.publish(Ping())
    assert seen == ["method", "lambda"]


def test_changes_of_subscription_in_a_handler_count_from_the_next_event(bus, seen):
    def hand_over(event):
        own.remove()
        old.remove()
        bus.subscribe(Ping, lambda event: seen.append(("new", event.number)))
        bus.publish(Ping(2))

    own = bus.subscribe(Ping, hand_over)
    old = bus.subscribe(Ping, lambda event: seen.append(("old", event.number)))
    bus.publish(Ping(1))
    assert seen == [("old", 1), ("new", 2)]


def test_events_published_in_a_handler_follow_the_current_one_in_order(bus, seen):
    def answer(event):
        bus.publish(Pong(1))
        bus.publish(Pong(2))
        seen.append("answered")

    bus.subscribe(Ping, answer)
    bus.subscribe(Pong, lambda event: event.number == 1 and bus.publish(Pong(3)))
    bus.subscribe(Event, seen.append)
    bus.publish(Ping())
    assert seen == ["answered", Ping(), Pong(1), Pong(2), Pong(3)]


def test_a_long_chain_of_events_does_not_exhaust_the_stack(bus, seen):
    bus.subscribe(Ping, lambda event: event.number < 5000 and bus.publish(Ping(event.number + 1)))
    bus.subscribe(Ping, seen.append)
    bus.publish(Ping(1))
    assert len(seen) == 5000


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_handlers_error_reaches_the_publisher_and_the_bus_starts_clean(bus, seen, error):
    def fail(event):
        bus.publish(Pong(1))
        raise error("from the handler")

    bus.subscribe(Ping, fail)
    bus.subscribe(Event, seen.append)
    with pytest.raises(error, match="from the handler"):
        bus.publish(Ping())
    bus.publish(Pong(2))
    assert seen == [Pong(2)]


@pytest.mark.parametrize("event_type", [int, "test_bus.ping", Ping(), None])
def test_only_an_event_class_can_be_subscribed_to(bus, event_type):
    with pytest.raises(TypeError, match="Cannot subscribe"):
        bus.subscribe(event_type, print)


def test_a_handler_must_be_callable(bus):
    with pytest.raises(TypeError, match="function of one event"):
        bus.subscribe(Ping, "print")


class Undeclared(Ping):
    """It would be stored under its parent's kind."""


@pytest.mark.parametrize("value", [None, {"kind": "x"}, Ping, Event(), Undeclared()])
def test_only_a_declared_event_can_be_published(bus, seen, value):
    bus.subscribe(Event, seen.append)
    with pytest.raises(TypeError, match=r"@orchestra\.event"):
        bus.publish(value)
    assert seen == []


def test_a_bad_publish_in_a_handler_fails_in_that_handler(bus, seen):
    def publish_junk(event):
        with pytest.raises(TypeError, match="not an event"):
            bus.publish("junk")
        seen.append("caught")

    bus.subscribe(Ping, publish_junk)
    bus.publish(Ping())
    assert seen == ["caught"]
