"""Actors, placement and supervision: the only code that imports Ray."""
