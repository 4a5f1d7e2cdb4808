import math

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from leaflift.importers.adapter import widen_float32_threshold

POWERS = st.builds(math.ldexp, st.sampled_from([1.0, -1.0]), st.integers(-152, 130))


@given(st.floats(allow_nan=False, max_value=1e308) | st.floats(-1e3, 1e3, width=32) | POWERS)
@example(-math.inf)
def test_widened_threshold_is_the_largest_double_that_rounds_to_at_most_it(threshold):
    widened = widen_float32_threshold(threshold)
    with np.errstate(over="ignore"):
        assert (
            float(np.float32(widened))
            <= threshold
            < float(np.float32(np.nextafter(widened, np.inf)))
        )
