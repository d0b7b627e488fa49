"""Makes fixtures/ with the first release's own code: `python -m tests.release.make_fixtures`.

It takes the release from git, runs record.py on it, and then checks that the release itself passes the tests of its
manual and of its stored runs. The fixtures are a record of the past: make them again only to add a case.
With the argument `record` or `record_wrappers`, only that module's are made.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE_COMMIT = "aca1001"
HERE = Path(__file__).parent


def main():
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch)
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
        shutil.copytree(HERE, release / "tests" / "release")
        variables = os.environ | {"PYTHONPATH": str(release), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

        def run_module(*arguments):
            subprocess.run([sys.executable, "-m", *arguments], cwd=release, env=variables, check=True)

        for recorder in sys.argv[1:] or ["record", "record_wrappers"]:
            run_module(f"tests.release.{recorder}")
        shutil.copytree(release / "tests" / "release" / "fixtures", HERE / "fixtures", dirs_exist_ok=True)
        tests = ["tests/release/test_manual.py", "tests/release/test_stored_runs.py"]
        run_module("pytest", "-q", "-m", "not slow", *tests)


if __name__ == "__main__":
    main()
