import pytest

from rlray.cluster.local import private_ray
from tests.system.drivers import Command, Threaded


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One real Ray, which all tests of a file share."""
    with private_ray(tmp_path_factory.mktemp("ray"), include_dashboard=False):
        yield


@pytest.fixture
def start(cluster):
    """Starts `rlray.train` in a thread, on the shared Ray."""
    return Threaded


@pytest.fixture
def command(tmp_path):
    """Starts the `rlray train` command, which brings up its own Ray."""
    commands = []

    def start(config, **options):
        commands.append(Command(config, tmp_path / f"command-{len(commands)}", **options))
        return commands[-1]

    yield start
    for started in commands:
        started.process.kill()
        started.process.wait()
