"""Rules on imports that import-linter cannot state. The others are in pyproject.toml."""

import ast
import subprocess
import sys
from pathlib import Path

import rlray

PACKAGE = Path(rlray.__file__).parent
RAY_INTERNALS = PACKAGE / "cluster/ray_internals.py"


def imported_names(tree):
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.extend(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.extend(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def is_foreign_private_attribute(node):
    is_private = node.attr.startswith("_") and not node.attr.startswith("__")
    return is_private and ast.unparse(node.value) not in ("self", "super()")


def uses_of_private_ray(path):
    """The private imports, attributes and arguments of Ray's in a module, and its overrides of `_do_request`."""
    tree = ast.parse(path.read_text())
    ray_imports = [name for name in imported_names(tree) if name.split(".")[0] == "ray"]
    if not ray_imports:
        return []
    uses = [name for name in ray_imports if "._" in name]
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg and node.arg.startswith("_"):
            uses.append(node.arg)
        elif isinstance(node, ast.FunctionDef) and node.name == "_do_request":
            uses.append(node.name)
        elif isinstance(node, ast.Attribute) and is_foreign_private_attribute(node):
            uses.append(ast.unparse(node))
    return uses


def test_only_one_module_uses_rays_private_api():
    assert {"ray._private.services", "_temp_dir", "_do_request"} <= set(uses_of_private_ray(RAY_INTERNALS))
    for path in PACKAGE.rglob("*.py"):
        if path != RAY_INTERNALS:
            assert uses_of_private_ray(path) == [], path


def test_the_source_does_not_import_unittest():
    for path in PACKAGE.rglob("*.py"):
        assert "unittest" not in [name.split(".")[0] for name in imported_names(ast.parse(path.read_text()))], path


def test_the_command_imports_no_ray_and_the_driver_and_the_buffer_no_torch():
    """Some of these modules import torch inside functions that only other actors call, so they are really imported."""
    script = """
import sys
import rlray, rlray.cli
assert "ray" not in sys.modules
import rlray.run, rlray.cluster.roles, rlray.buffer.buffer, rlray.buffer.service
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
