"""Gathers what a run needs of the user's files, to be unpacked on every node as its working folder.

Only what the config names is taken, with the local code that this imports and the files that such code names. So
nothing depends on ignore files, and checkpoints beside the config stay where they are.
"""

import ast
import contextlib
import glob
import importlib.machinery
import importlib.util
import logging
import os
import sysconfig
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlray.config import Config, PathKind
from rlray.config.paths import CODE_KINDS, INPUT_KINDS, map_paths
from rlray.config.walk import Setting
from rlray.errors import UserError
from rlray.store.run_folder import RunFolder

logger = logging.getLogger(__name__)
# Ray's job server takes 100 MiB in one upload.
MAX_BYTES = 90 * 2**20
OWN_SOURCE = Path(__file__).parents[1]


class Package:
    def __init__(self) -> None:
        self.files: dict[str, Path] = {}
        """By their name in the package."""
        self._bytes = 0
        self._seen: set[object] = set()
        self._add(OWN_SOURCE, "rlray")  # The cluster then runs the very version that checked the config.

    def include(self, path: Path, skipped: Sequence[str] = ()) -> None:
        if not path.exists():
            raise UserError(f"There is no {path} to include")
        if not self._add(path, _name(path), skipped):
            raise UserError(f"{path} is too large to ship: a job takes {MAX_BYTES >> 20} MiB in all")

    def take(self, config: Config) -> Config:
        """Adds the config's inputs. Gives the config as it reads from within the package."""
        data = map_paths(config.to_dict(), lambda setting, source: self._code(source), CODE_KINDS)
        data = map_paths(data, self._data, INPUT_KINDS - CODE_KINDS)
        return Config.model_validate(data)

    def write(self, target: Path, extra: dict[str, str] | None = None) -> None:
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            # Ray strips a lone top folder, and this file makes sure that there is none.
            for name, text in ({".rlray": ""} | (extra or {})).items():
                archive.writestr(name, text)
            for name, path in self.files.items():
                archive.write(path, name)

    def _data(self, setting: Setting, value: str) -> str:
        if not os.path.isabs(value):  # A hub name, or a path that only the cluster has.
            return value
        paths = [value] if os.path.exists(value) else glob.glob(value, recursive=True)
        before = dict(self.files), self._bytes
        if all(self._add(Path(path), _name(Path(path)), links=setting.path_kind is PathKind.DATA) for path in paths):
            return _name(Path(value)) if paths else value
        self.files, self._bytes = before
        logger.info("%s is too large to ship, so the cluster must have it at the same path: %s", setting.key, value)
        return value

    def _code(self, source: str) -> str:
        if not source.endswith(".py"):
            self._module(source.partition(".")[0], None)
        elif os.path.isabs(source) and (path := Path(source)).is_file():
            self._scan(path, _name(path), path.parent)
            return _name(path)
        return source

    def _module(self, name: str, beside: Path | None) -> None:
        """Adds a top-level module or package, unless it is installed in the usual way."""
        if (name, beside) in self._seen or name == "rlray":
            return
        self._seen.add((name, beside))
        near = importlib.machinery.PathFinder.find_spec(name, [str(beside)]) if beside else None
        found = [near, importlib.machinery.PathFinder.find_spec(name, [os.getcwd()])]
        with contextlib.suppress(ValueError):
            found.append(importlib.util.find_spec(name))
        # As in an import, a folder without __init__.py counts only if nothing else has that name.
        spec = min(filter(None, found), key=lambda each: each.origin is None, default=None)
        folder = _name(beside) if beside and spec is near else "."
        for place in map(Path, (spec.submodule_search_locations or [spec.origin or ""]) if spec else []):
            if place.is_absolute() and not _installed(place):
                # Of a folder without __init__.py, only the code.
                for file in _walk(place) if place.is_dir() else [place]:
                    if file.suffix == ".py" or (place / "__init__.py").exists():
                        self._scan(file, os.path.normpath(folder / file.relative_to(place.parent)), beside)

    def _scan(self, file: Path, name: str, beside: Path | None) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        if not self._add(file, name):
            logger.info("%s is too large to ship", file)
        if file.suffix != ".py":
            return
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # The import on the cluster will say so, with the line.
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._module(alias.name.partition(".")[0], beside)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                self._module(node.module.partition(".")[0], beside)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _plain_name(node.value):
                for folder, within in ((file.parent, os.path.dirname(name)), (Path.cwd(), "")):
                    if os.path.isfile(folder / node.value):
                        self._scan(folder / node.value, os.path.normpath(os.path.join(within, node.value)), beside)

    def _add(self, path: Path, name: str, skipped: Sequence[str] = (), links: bool = False) -> bool:
        """Adds a file or a folder, unless the package would then be too large."""
        found, room = {}, MAX_BYTES - self._bytes
        for file in _walk(path, skipped, links) if path.is_dir() else [path]:
            if (key := os.path.normpath(name / file.relative_to(path))) not in self.files:
                found[key] = file
                if (room := room - file.stat().st_size) < 0:
                    return False
        self.files |= found
        self._bytes = MAX_BYTES - room
        return True


def _name(path: Path) -> str:
    """What lies in the working folder keeps its place, so that relative paths in the user's code still hold."""
    path = Path(os.path.abspath(path))
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else f"elsewhere{path}")


def _plain_name(text: str) -> bool:
    """A hidden file, such as `.env`, may hold secrets, and is shipped only when asked for."""
    return 0 < len(text) < 256 and text.isprintable() and not any(p[0] in "./" for p in Path(text).parts)


def _installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def _walk(folder: Path, skipped: Sequence[str] = (), links: bool = False) -> Iterator[Path]:
    """Leaves out hidden entries, caches, virtual environments and runs. Linked folders too, unless `links` is set."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__" or any(path.match(s.strip("/")) for s in skipped):
            continue
        if path.is_file():
            yield path
        elif path.is_symlink() and (not links or path.resolve() in [above.resolve() for above in path.parents]):
            continue
        elif path.is_dir() and not ((path / "pyvenv.cfg").exists() or RunFolder(path).is_run):
            yield from _walk(path, skipped, links)
