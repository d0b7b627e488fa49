"""Installs the virtual environment of the tests' OpenEnv servers, so that the tests themselves need no network."""

from rlray.envs.openenv.install import server_python
from rlray.envs.openenv.server import server_folder

if __name__ == "__main__":
    server_python(server_folder("sums"))
