"""Installs the virtual environment of the tests' OpenEnv servers, so that the tests themselves need no network."""

from rlray.envs.openenv.server import server_folder, server_python

if __name__ == "__main__":
    server_python(server_folder("sums"))
