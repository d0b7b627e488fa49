"""The user's reward functions, run in processes that can be killed."""
