"""Runs code that the model wrote, without a network, the user's files or their environment variables."""
