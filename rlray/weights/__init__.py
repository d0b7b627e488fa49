"""Weight snapshots: their buckets, their transport and the probe that proves them."""
