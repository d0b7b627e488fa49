"""Playing tasks: chat tokens, the episode loop and the generator."""
