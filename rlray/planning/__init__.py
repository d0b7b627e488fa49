"""Sizes a run for its GPUs: memory, time, and the settings that the user left out. Plain arithmetic, without torch."""
