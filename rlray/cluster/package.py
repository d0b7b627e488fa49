"""Gathers what a run needs of the user's files, to be unpacked on every node as its working folder.

Only what the config names is taken, with the local code that this imports and the files that such code names. So
nothing depends on ignore files, and checkpoints beside the config stay where they are.
"""

import ast
import contextlib
import glob
import importlib.util
import logging
import os
import sysconfig
import zipfile
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from rlray.config import Config, PathKind
from rlray.config.paths import CODE_KINDS, ELSEWHERE, INPUT_KINDS, map_paths
from rlray.config.walk import Setting
from rlray.errors import UserError
from rlray.objects import REFERENCE
from rlray.store.run_folder import RunFolder

logger = logging.getLogger(__name__)
# Ray's job server takes 100 MiB in one upload.
MAX_BYTES = 90 * 2**20
OWN_SOURCE = Path(__file__).parents[1]


class Package:
    """The files that are shipped to a cluster. It always holds rlray's own source."""

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}
        """Each file's path on this machine, by its name in the package."""
        self._bytes = 0
        self._seen_modules: set[tuple[str, Path | None]] = set()
        self._scanned_names: set[str] = set()
        self._add(OWN_SOURCE, "rlray")  # The cluster then runs the very version that checked the config.

    def include(self, path: Path, skipped: Sequence[str] = ()) -> None:
        """Adds a file or a folder that the user has named, without what matches a pattern in `skipped`."""
        if not path.exists():
            raise UserError(f"There is no {path} to include")
        if not self._add(path, _name_in_package(path), skipped):
            raise UserError(f"{path} is too large to ship: a job takes {MAX_BYTES >> 20} MiB in all")

    def take(self, config: Config) -> Config:
        """Adds the config's inputs, and returns the config with the paths that they have in the package."""
        # Code goes first, so that large data cannot crowd it out.
        settings = map_paths(config.to_dict(), lambda setting, source: self._add_code(source), CODE_KINDS)
        settings = map_paths(settings, self._add_data, INPUT_KINDS - CODE_KINDS)
        return Config.model_validate(settings)

    def write(self, target: Path, extra: dict[str, str] | None = None) -> None:
        """Writes the package as a zip file. `extra` holds the text of further files, by name."""
        # Ray strips a lone top folder, and this file makes sure that there is none.
        texts = {".rlray": ""} | (extra or {})
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            for name, text in texts.items():
                archive.writestr(name, text)
            for name, path in self.files.items():
                archive.write(path, name)

    def _add_data(self, setting: Setting, value: str) -> str:
        """Adds all that a path or a glob names, or none of it. Returns the value that the cluster should use."""
        if not os.path.isabs(value):  # A hub name, or a path that only the cluster has.
            return value
        paths = [value] if os.path.exists(value) else glob.glob(value, recursive=True)
        if not paths:
            return value
        files_before = dict(self.files)
        bytes_before = self._bytes
        is_dataset = setting.path_kind is PathKind.DATA
        for path in map(Path, paths):
            if not self._add(path, _name_in_package(path), follow_links=is_dataset):
                self.files = files_before
                self._bytes = bytes_before
                logger.info(
                    "%s is too large to ship, so the cluster must have it at the same path: %s", setting.key, value
                )
                return value
        return _name_in_package(Path(value))

    def _add_code(self, source: str) -> str:
        """Adds a Python file or a module with what it uses. Returns the value that the cluster should use."""
        if REFERENCE.fullmatch(source):  # An object goes to the actors in a call.
            return source
        if not source.endswith(".py"):
            self._add_module(source, script_folder=None)
            return source
        path = Path(source)
        if not path.is_absolute() or not path.is_file():
            return source
        name = _name_in_package(path)
        self._add_and_scan(path, name, script_folder=path.parent)
        return name

    def _add_module(self, dotted_name: str, script_folder: Path | None) -> None:
        """Adds a module's top-level package, unless it is installed in the usual way.

        `script_folder` is the folder of the user's Python file, where its imports are looked for first.
        """
        name = dotted_name.partition(".")[0]
        if name == "rlray" or (name, script_folder) in self._seen_modules:
            return
        self._seen_modules.add((name, script_folder))
        locations, folder_in_package = _find_module(name, script_folder)
        for location in locations:
            if not location.is_absolute() or _is_installed(location):
                continue
            is_package = (location / "__init__.py").exists()
            for file in _files_at(location):
                if is_package or file.suffix == ".py":  # Of a folder without __init__.py, only the code is taken.
                    file_name = os.path.normpath(folder_in_package / file.relative_to(location.parent))
                    self._add_and_scan(file, file_name, script_folder)

    def _add_and_scan(self, file: Path, name: str, script_folder: Path | None) -> None:
        """Adds a file. For Python code, also adds the modules that it imports and the files that its strings name."""
        if name in self._scanned_names:
            return
        self._scanned_names.add(name)
        if not self._add(file, name):
            logger.info("%s is too large to ship", file)
        if file.suffix != ".py":
            return
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # The import on the cluster will say so, with the line.
            return
        # A string may name a file beside the code or in the working folder. Each folder is paired with its name.
        folders = [(file.parent, os.path.dirname(name)), (Path.cwd(), "")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_module(alias.name, script_folder)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                self._add_module(node.module, script_folder)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _may_name_a_file(node.value):
                for folder, folder_in_package in folders:
                    if os.path.isfile(folder / node.value):
                        file_name = os.path.normpath(os.path.join(folder_in_package, node.value))
                        self._add_and_scan(folder / node.value, file_name, script_folder)

    def _add(self, path: Path, name: str, skipped: Sequence[str] = (), follow_links: bool = False) -> bool:
        """Adds a file or a folder under `name`. If the package would be too large, adds nothing and returns False."""
        new_files = {}
        total_bytes = self._bytes
        for file in _files_at(path, skipped, follow_links):
            file_name = os.path.normpath(name / file.relative_to(path))
            if file_name in self.files:
                continue
            new_files[file_name] = file
            total_bytes += file.stat().st_size
            if total_bytes > MAX_BYTES:
                return False
        self.files |= new_files
        self._bytes = total_bytes
        return True


def _find_module(name: str, script_folder: Path | None) -> tuple[list[Path], str]:
    """Finds a top-level module as an import would. Returns its files or folders, and their folder in the package."""
    candidates: list[tuple[ModuleSpec | None, str]] = []
    if script_folder:
        candidates.append((PathFinder.find_spec(name, [str(script_folder)]), _name_in_package(script_folder)))
    candidates.append((PathFinder.find_spec(name, [os.getcwd()]), "."))
    with contextlib.suppress(ValueError):
        candidates.append((importlib.util.find_spec(name), "."))
    found = [(spec, folder) for spec, folder in candidates if spec is not None]
    if not found:
        return [], "."
    # A folder without __init__.py has no origin, and counts only if nothing else has that name.
    spec, folder_in_package = min(found, key=lambda candidate: candidate[0].origin is None)
    locations = spec.submodule_search_locations or [spec.origin or ""]
    return [Path(location) for location in locations], folder_in_package


def _name_in_package(path: Path) -> str:
    """What lies in the working folder keeps its relative path, so that such paths in the user's code still hold."""
    path = Path(os.path.abspath(path))
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return f"{ELSEWHERE}{path}"


def _may_name_a_file(text: str) -> bool:
    """Whether a string could be the relative path of a visible file.

    A hidden file, such as `.env`, may hold secrets, and is shipped only when the user asks for it.
    """
    if not 0 < len(text) < 256 or not text.isprintable():
        return False
    return not any(part.startswith((".", "/")) for part in Path(text).parts)


def _is_installed(path: Path) -> bool:
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return True
    return path.is_relative_to(sysconfig.get_path("stdlib"))


def _files_at(path: Path, skipped: Sequence[str] = (), follow_links: bool = False) -> Iterator[Path]:
    """Yields a file itself, or the files under a folder.

    Hidden entries, caches, virtual environments and runs are left out. So are linked folders, unless `follow_links`.
    """
    if not path.is_dir():
        yield path
        return
    for entry in sorted(path.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if any(entry.match(pattern.strip("/")) for pattern in skipped):
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and _should_enter(entry, follow_links):
            yield from _files_at(entry, skipped, follow_links)


def _should_enter(folder: Path, follow_links: bool) -> bool:
    if folder.is_symlink():
        is_loop = folder.resolve() in [parent.resolve() for parent in folder.parents]
        if is_loop or not follow_links:
            return False
    is_virtual_environment = (folder / "pyvenv.cfg").exists()
    return not is_virtual_environment and not RunFolder(folder).is_run
