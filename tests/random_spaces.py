"""Hypothesis strategies for Gymnasium spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

_shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
_starts = st.integers(-3, 3)


@st.composite
def _float_box(draw):
    shape, dtype = draw(_shapes), draw(st.sampled_from([np.float32, np.float64]))
    ranges = st.sampled_from([(-1, 1), (0.1, 0.7), (10, 20), (-np.inf, np.inf), (5, np.inf)])
    ends = np.array([draw(ranges) for _ in range(int(np.prod(shape)))], dtype)
    return spaces.Box(ends[:, 0].reshape(shape), ends[:, 1].reshape(shape), shape, dtype)


@st.composite
def _multi_discrete(draw):
    counts = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    return spaces.MultiDiscrete(counts, start=[draw(_starts) for _ in counts])


leaf_spaces = st.one_of(
    _float_box(),
    st.builds(spaces.Box, _starts, st.sampled_from([4, 100]), _shapes, st.just(np.int32)),
    st.builds(spaces.Discrete, st.integers(1, 5), start=_starts),
    _multi_discrete(),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
)

nested_spaces = st.recursive(
    leaf_spaces,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zay"), parts, min_size=1).map(
            lambda fields: spaces.Dict(list(fields.items()))
        )
    ),
    max_leaves=5,
)
