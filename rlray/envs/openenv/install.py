"""Makes a virtual environment for each OpenEnv server, since `openenv` cannot be installed beside vLLM."""

import hashlib
import json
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
    """Returns the interpreter of a cached virtual environment with a server's requirements, made on first use."""
    requirements = _requirements(folder)
    venv = cache_folder() / "servers" / _cache_key(folder, requirements)
    venv.parent.mkdir(parents=True, exist_ok=True)
    marker = venv / "installed"
    try:
        with FileLock(venv.with_suffix(".lock"), timeout=INSTALL_TIMEOUT):
            if not marker.exists():
                logger.info("Installing the server's packages in %s (once)", venv)
                _create_venv(venv, folder, requirements)
                marker.touch()
    except (Timeout, subprocess.TimeoutExpired):
        raise RunError(f"Installing the server's packages in {venv} took more than {INSTALL_TIMEOUT} s") from None
    return venv / "bin" / "python"


def _cache_key(folder: Path, requirements: str) -> str:
    """Servers with the same requirements share a virtual environment, unless those may name the server's own files."""
    has_path_or_option = re.search(r"^\s*[.-]", requirements, re.MULTILINE)
    location = folder.resolve() if has_path_or_option else ""
    identity = f"{sys.base_prefix}\n{sys.version}\n{requirements}{location}"
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _create_venv(venv: Path, folder: Path, requirements: str) -> None:
    _run_installer([sys.executable, "-m", "venv", "--clear", venv], folder)
    requirements_file = venv / "requirements.txt"
    requirements_file.write_text(requirements)
    if not (folder / "pyproject.toml").is_file():
        requirements_file = folder.absolute() / "requirements.txt"  # It may name files beside it.
    _run_installer([venv / "bin" / "python", "-m", "pip", "install", "--no-cache-dir", "-r", requirements_file], folder)


def _requirements(folder: Path) -> str:
    """Returns a server's requirements, one to a line."""
    project = folder / "pyproject.toml"
    if project.is_file():
        try:
            return "\n".join(tomllib.loads(project.read_text("utf-8"))["project"]["dependencies"])
        except (tomllib.TOMLDecodeError, UnicodeDecodeError, KeyError):
            raise UserError(f"env.server: cannot read project.dependencies in {project}") from None
    requirements_file = folder / "requirements.txt"
    if requirements_file.is_file():
        encoding = json.detect_encoding(requirements_file.read_bytes())  # pip also takes UTF-16, as PowerShell writes.
        return requirements_file.read_text(encoding, errors="replace").strip()
    raise UserError(f"env.server: {folder} has neither a pyproject.toml nor a requirements.txt")


def _run_installer(command: list[str | Path], folder: Path) -> None:
    result = subprocess.run(
        command, cwd=folder, env=inherited_variables(), capture_output=True, text=True, timeout=INSTALL_TIMEOUT
    )
    if result.returncode:
        raise UserError(f"env.server: installing its packages failed:\n{last_lines(result.stdout + result.stderr, 5)}")


def inherited_variables() -> dict[str, str]:
    """Returns the environment variables for a server or its installer, without our import path and Ray's token."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "RAY_AUTH_TOKEN")}
    return inherited | {"GRADIO_ANALYTICS_ENABLED": "False", "PYTHONDONTWRITEBYTECODE": "1"}


def last_lines(text: str, count: int) -> str:
    return "\n".join(text.strip().splitlines()[-count:])
