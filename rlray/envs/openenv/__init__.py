"""OpenEnv, spoken over its wire protocol: the openenv package cannot be installed beside vLLM."""
