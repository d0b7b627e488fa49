"""Where tasks and rewards come from: the Env protocol, datasets and OpenEnv servers."""
