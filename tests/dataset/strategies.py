"""Drawn pipelines as the plain data that the reference interprets, each with a seed.

A new operation needs an entry in `building` and `drawing`, and one in `reference.OPERATIONS`.
"""

import torch  # noqa: F401  (once it is loaded, drawn functions use its generator too)
from hypothesis import strategies as st

import orchestra.dataset as ds
from orchestra.testing import strategies
from tests.support.drawn_pipelines import building, drawing, spec_of

worker_settings = st.builds(
    building.Workers,
    st.sampled_from([2, 3, 0, 1, 2]),
    st.booleans(),
    st.frozensets(st.sampled_from(["source", "map", "failing_map", "filter", "batch"]), max_size=2),
)


def pipelines(**limits):
    """Draw any of the public strategy's pipelines, or those within the limits of its `specs`."""
    public = strategies.pipelines(bad_rows=True).map(spec_of)
    specs = drawing.specs(**limits) if limits else public
    return st.builds(lambda seed, spec: {"seed": seed, **spec}, st.integers(0, 2**32 - 1), specs)


def iterate(spec, workers=building.SERIAL, **options):
    """Return a new dict iterator, under the spec's seed."""
    ds.config.set_seed(spec["seed"])
    return building.build(spec, workers).create_dict_iterator(**options)
