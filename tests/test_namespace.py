import subprocess
import sys

import pytest

import orchestra


def test_every_public_name_loads_and_nothing_else_does():
    assert set(orchestra.__all__) <= set(dir(orchestra))
    assert all(getattr(orchestra, name) is not None for name in orchestra.__all__)
    with pytest.raises(AttributeError, match="no attribute 'Trainor'"):
        _ = orchestra.Trainor


def test_all_public_names_together_load_no_optional_library():
    script = (
        "import sys; from orchestra import *\n"
        "optional = {'torch', 'jax', 'PIL', 'pyarrow', 'transformers', 'hypothesis'}\n"
        "assert not optional & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
