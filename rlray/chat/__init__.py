"""Conversations as tokens, and sampled tokens as replies."""
