"""Where tasks come from: dataset files, the hub, seeds and mixes."""
