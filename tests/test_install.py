"""The wheel, the `rlray` command's start, and the optional extras."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import rlray
from rlray.cli import main
from rlray.config import RewardFunction, check_extras, load_config
from rlray.extras import EXTRAS
from rlray.rewards.function import Function

ROOT = Path(__file__).parents[1]
SLOW_IMPORTS = {"numpy", "pyarrow", "ray", "rich", "torch", "transformers"}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """A folder with the contents of a freshly built wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_the_package_the_recipes_and_the_licence(unpacked):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    assert files(unpacked / "rlray") == files(ROOT / "rlray") | {"recipes" / path for path in files(ROOT / "configs")}
    assert (unpacked / "rlray/py.typed").is_file()
    assert (unpacked / f"rlray-{rlray.__version__}.dist-info/licenses/LICENSE").is_file()


def test_a_recipe_and_its_files_are_found_from_an_empty_folder(unpacked, tmp_path):
    script = "import rlray.cli; print(rlray.load_config('echo').env.path); rlray.cli.main(['check', 'echo', '--tasks'])"
    env = os.environ | {"PYTHONPATH": str(unpacked)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True)
    path, row, *_ = output.splitlines()
    assert Path(path).is_relative_to(unpacked)
    assert json.loads(row)


def test_every_package_that_the_tests_install_by_name_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [extra for name, extra in project["optional-dependencies"].items() if name != "linear-attention"]
    named = {re.match(r"[\w-]+", line)[0].lower() for lines in [project["dependencies"], *extras] for line in lines}
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "requirements/constraints.txt").read_text(), re.MULTILINE)
    assert named - set(pinned) == {"rlray"}


def test_the_help_imports_no_heavy_library():
    script = "import sys, rlray.cli; rlray.cli.make_parser().format_help()"
    script += f"; assert not {SLOW_IMPORTS} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_command_gives_its_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"rlray {rlray.__version__}\n"


def test_rlray_knows_every_extra_in_pyproject():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert EXTRAS.keys() == extras.keys() - {"dev", "linear-attention"}  # No run needs these.


@pytest.mark.parametrize(
    ("extra", "overrides"),
    [("vllm", ["generators.engine=vllm"]), ("lora", ["lora.rank=4"]), ("nf4", ["lora={rank: 4, quantize: nf4}"])],
)
def test_a_missing_extra_is_named_with_its_command(monkeypatch, extra, overrides):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)  # An injected fault.
    with pytest.raises(rlray.UserError, match=rf"pip install 'rlray\[{extra}\]'"):
        check_extras(load_config("quickstart", overrides))


def test_the_missing_extra_of_a_built_in_reward_is_named_with_its_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)  # An injected fault.
    with pytest.raises(rlray.UserError, match=r"pip install 'rlray\[math\]'"):
        Function(RewardFunction(function="math"))
