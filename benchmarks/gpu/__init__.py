"""The GPU check: rlray's CUDA paths against plain Transformers, and the learner's speed. Start at `parts.py`."""
