"""The commands other than `train` and `eval`."""
