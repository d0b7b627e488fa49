"""Typed settings, and how they are read from YAML."""

from rlray.config.load import load_config
from rlray.config.schema import Config

__all__ = ["Config", "load_config"]
