"""Inference engines. They take token ids, and return sampled token ids with their log-probs and weight versions."""
