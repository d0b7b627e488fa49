"""A client for OpenEnv servers. It speaks the wire protocol itself: `openenv` cannot be installed beside vLLM."""
