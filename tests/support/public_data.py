"""The location of the public data sets, which are not part of the repository."""

import os
from pathlib import Path

DATA_DIRECTORY = Path(
    os.environ.get("LEAFLIFT_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")
)
