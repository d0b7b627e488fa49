"""Environments: the Env protocol, and its forms for datasets, OpenEnv servers, the user's classes, Gym and tools."""
