"""Seeded Hypothesis strategies."""

import os

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from tests.support import ALL_DTYPES, LAYOUTS, Embedded, random_values

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "150")),
    suppress_health_check=list(HealthCheck),
)

dtypes = st.sampled_from(ALL_DTYPES)
generators = st.integers(0, 2**32).map(np.random.default_rng)


def shapes(min_dims=0, min_side=0):
    """Mostly small, and sometimes with a long axis."""
    small = npst.array_shapes(min_dims=min_dims, max_dims=4, min_side=min_side, max_side=5)
    long = st.tuples(st.integers(1, 4), st.integers(30, 700)).flatmap(st.permutations).map(tuple)
    return small | small | long | st.tuples(st.integers(min_side, 3000))


@st.composite
def embedded(draw, dtype=dtypes, shape=None):
    rng, chosen = draw(generators), draw(dtype)
    values = random_values(rng, chosen, draw(shapes() if shape is None else shape))
    return Embedded(values, chosen, draw(st.sampled_from(LAYOUTS)), rng)
