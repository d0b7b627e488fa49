"""Renders conversations as tokens, and parses sampled tokens into replies."""
