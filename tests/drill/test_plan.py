from hypothesis import given
from hypothesis import strategies as st

from orchestra.drill._orders import Activity
from orchestra.drill._plan import draw_kills, save_intervals
from orchestra.drill._records import Spent
from orchestra.drill._trace import Trace


def trace_of(length, saves=()):
    steps = range(1, length + 1)
    spent = [Spent(step, Activity.STEP, 1.0) for step in steps]
    spent += [Spent(step, Activity.SAVE, 1.0) for step in saves]
    return Trace(updated=dict.fromkeys(steps, ""), spent=spent)


@given(st.lists(st.integers(4, 40), min_size=1, max_size=3), st.integers(3, 50), st.integers())
def test_kills_come_in_order_and_each_call_has_one_between_its_middle_and_its_end(
    lengths, count, seed
):
    traces = {call: trace_of(length, [length]) for call, length in enumerate(lengths)}
    kills = draw_kills(traces, count, seed)

    places = [(kill.call, kill.step) for kill in kills]
    assert places == sorted(set(places))
    assert len(kills) == min(count, sum(lengths))
    for call, length in enumerate(lengths):
        assert any(length // 2 < kill.step < length for kill in kills if kill.call == call)


def test_the_seed_decides_the_kills():
    first, again, other = (draw_kills({0: trace_of(100)}, 5, seed) for seed in (1, 1, 2))
    assert first == again != other


def test_only_a_call_without_an_early_checkpoint_gets_saves():
    traces = {0: trace_of(100, [50]), 1: trace_of(100, [51])}
    assert save_intervals(traces, draw_kills(traces, 2, 0)).keys() == {1}
