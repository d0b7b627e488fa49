"""Benchmarks. Run each from the repository's root, as `python -m benchmarks.NAME`."""

import os

# rlray's actors set this. Setting it here gives huge pages also to the parts that are timed alone, and to TRL.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
