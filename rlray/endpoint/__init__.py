"""Serves the policy to an episode's agent through OpenAI's and Anthropic's HTTP APIs."""
