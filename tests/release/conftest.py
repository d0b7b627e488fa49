import pytest

from tests.release.stored import unpack_project


@pytest.fixture
def project(tmp_path):
    """A fresh copy of the folder in which the first release trained."""
    return unpack_project(tmp_path / "project")
