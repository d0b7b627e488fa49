"""The teachers of distillation: a model in this process, or a vLLM server."""
