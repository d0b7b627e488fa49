"""The report: a run's curves, timeline and conversations, as one HTML file that needs nothing else."""

from rlray.monitor.report.page import write_report

__all__ = ["write_report"]
