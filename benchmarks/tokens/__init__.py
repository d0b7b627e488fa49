"""What a batch of tokens costs the learner's ranks and the buffer. `__main__.py` describes the benchmark."""
