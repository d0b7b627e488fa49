"""Prints what the installed vLLM requires, apart from torch and its media packages, which text models do not need."""

import re
from importlib.metadata import packages_distributions, requires

for requirement in requires(packages_distributions()["vllm"][0]) or []:
    if not re.match(r"torch(vision|audio|codec)?\b", requirement) and "extra ==" not in requirement:
        print(requirement)
