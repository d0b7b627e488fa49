"""Weight updates: their buckets, their transports, and the probe that verifies them."""
