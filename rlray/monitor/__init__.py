"""Monitoring: the progress bar, the diagnosis, the report, Prometheus gauges and the trackers."""
