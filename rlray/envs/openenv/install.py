"""A virtual environment for each OpenEnv server: the `openenv` package cannot be installed beside vLLM."""

import hashlib
import logging
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from filelock import FileLock, Timeout

from rlray.errors import RunError, UserError
from rlray.host import cache_folder

logger = logging.getLogger(__name__)
INSTALL_TIMEOUT = 1800


def server_python(folder: Path) -> Path:
    """The interpreter of a virtual environment with the server's requirements. It is made on first use."""
    requirements = _requirements(folder)
    own = folder.resolve() if re.search(r"^\s*[.-]", requirements, re.MULTILINE) else ""  # They may name its files.
    key = hashlib.sha256(f"{sys.base_prefix}\n{sys.version}\n{requirements}{own}".encode()).hexdigest()[:16]
    venv = cache_folder() / "servers" / key
    python, done = venv / "bin" / "python", venv / "installed"
    venv.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(venv.with_suffix(".lock"), timeout=INSTALL_TIMEOUT):
            if not done.exists():
                logger.info("Installing the server's packages in %s (once)", venv)
                _install([sys.executable, "-m", "venv", "--clear", venv], folder)
                listed = (venv if (folder / "pyproject.toml").is_file() else folder.absolute()) / "requirements.txt"
                (venv / "requirements.txt").write_text(requirements)
                _install([python, "-m", "pip", "install", "--no-cache-dir", "-r", listed], folder)
                done.touch()
    except (Timeout, subprocess.TimeoutExpired):
        raise RunError(f"Installing the server's packages in {venv} took more than {INSTALL_TIMEOUT} s") from None
    return python


def _requirements(folder: Path) -> str:
    if (project := folder / "pyproject.toml").is_file():
        try:
            return "\n".join(tomllib.loads(project.read_text())["project"]["dependencies"])
        except (tomllib.TOMLDecodeError, KeyError):
            raise UserError(f"env.server: cannot read project.dependencies in {project}") from None
    if (listed := folder / "requirements.txt").is_file():
        return listed.read_text().strip()
    raise UserError(f"env.server: {folder} has neither a pyproject.toml nor a requirements.txt")


def _install(command: list[str | Path], folder: Path) -> None:
    result = subprocess.run(
        command, cwd=folder, env=inherited_variables(), capture_output=True, text=True, timeout=INSTALL_TIMEOUT
    )
    if result.returncode:
        raise UserError(f"env.server: installing its packages failed:\n{last_lines(result.stdout + result.stderr, 5)}")


def inherited_variables() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "RAY_AUTH_TOKEN")}
    return inherited | {"GRADIO_ANALYTICS_ENABLED": "False", "PYTHONDONTWRITEBYTECODE": "1"}


def last_lines(text: str, lines: int) -> str:
    return "\n".join(text.strip().splitlines()[-lines:])
