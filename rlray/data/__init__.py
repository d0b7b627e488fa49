"""The nouns that every part shares: tasks, conversations, trajectories and groups."""
