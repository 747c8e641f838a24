"""`ds.config`: defaults, bounds, and that a rejected value changes nothing."""

import pytest

from orchestra.dataset import config

# For each: the default, a good value, values of a wrong type, and values out of bounds.
SETTINGS = {
    "callback_timeout": (60, 2**31 - 1, [1.5, True, "1"], [0, 2**31]),
    "enable_autotune": (False, True, [1, None], []),
    "autotune_interval": (0, 20, [20.012, True], [-1, 2**31]),
    "seed": (5489, 2**32 - 1, [1.0, False], [-1, 2**32]),
    "max_bad_share": (0.4, 1.0, ["all"], [-0.1, 1.1]),
    "read_ahead_bytes": (256 * 2**20, 1, [1e6], [0]),
    "worker_timeout": (300.0, 0.5, [None], [0]),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_takes_good_values_quietly_and_keeps_them_after_bad_ones(name, capfd):
    default, good, wrong_types, out_of_bounds = SETTINGS[name]
    get, set_ = getattr(config, f"get_{name}"), getattr(config, f"set_{name}")
    assert (get(), type(get())) == (default, type(default))

    set_(good)
    for error, values in [(TypeError, wrong_types), (ValueError, out_of_bounds)]:
        for value in values:
            with pytest.raises(error, match=name):
                set_(value)

    assert get() == good
    assert capfd.readouterr() == ("", "")
