"""The generator: its loop, its episodes and the agents that drive them."""
