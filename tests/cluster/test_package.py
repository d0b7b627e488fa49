import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from rlray import Config, UserError
from rlray.cluster import package as package_module
from rlray.cluster.package import Package
from rlray.config import load_config

FILES = {
    "project/.gitignore": "*.jsonl",
    "project/.env": "KEY=1",
    "project/run.yaml": "model: a/b\noutput: runs/new\nenv: {path: 'data/*.jsonl', reward: '../code/reward.py:score'}",
    "project/data/one.jsonl": "{}",
    "project/data/notes.txt": "",
    "project/limits.txt": "2",
    "project/tools/__init__.py": "from . import inner",
    "project/tools/inner.py": "import pathlib; BONUS = int(pathlib.Path(__file__).with_name('b' + '.txt').read_text())",
    "project/tools/b.txt": "30",
    "project/runs/old/config.yaml": "# An rlray run",
    "project/runs/old/checkpoints/weights": "",
    "code/reward.py": "import json, yaml, helper\nfrom tools import inner\nSECRET = '.env'\n"
    "def score(): return helper.WORDS + int(open('limits.txt').read()) + inner.BONUS",
    "code/helper.py": "import pathlib; WORDS = int((pathlib.Path(__file__).parent / 'words.txt').read_text())",
    "code/words.txt": "100",
    "code/unused.py": "",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    return load_config("run.yaml")


def shipped(package):
    return {Path(name).name for name in package.files if not name.startswith("rlray/")}


def test_what_the_config_names_and_imports_is_shipped_and_works_alone(project, tmp_path):
    package = Package()
    config = package.take(project)
    code = {"reward.py", "helper.py", "words.txt", "limits.txt", "__init__.py", "inner.py", "b.txt"}
    assert shipped(package) == {"one.jsonl", *code}
    assert config.env.path == "data/*.jsonl"
    assert config.model == "a/b"
    package.write(tmp_path / "package.zip")
    node = tmp_path / "node"
    zipfile.ZipFile(tmp_path / "package.zip").extractall(node)
    (tmp_path / "code").rename(tmp_path / "gone")
    script = (
        "import os, runpy, sys, rlray; assert rlray.__file__.startswith(os.getcwd())\n"
        "sys.path.append(os.path.dirname(sys.argv[1])); print(runpy.run_path(sys.argv[1])['score']())"
    )
    command = [sys.executable, "-c", script, config.env.reward.partition(":")[0]]
    assert subprocess.run(command, cwd=node, capture_output=True, text=True).stdout == "132\n"


def test_a_reward_in_a_local_package_is_shipped(project):
    package = Package()
    package.take(load_config("run.yaml", ["env.reward=tools.inner:score"]))
    assert {"tools/inner.py", "tools/b.txt"} <= package.files.keys()


def test_a_datasets_linked_folders_are_shipped_and_a_loop_of_links_ends(project, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/two.jsonl").write_text("{}")
    Path("data/more").symlink_to(tmp_path / "more")
    Path("data/more/back").symlink_to(tmp_path / "project/data")
    package = Package()
    package.take(load_config("run.yaml", ["env.path=data"]))
    assert [name for name in package.files if name.endswith(".jsonl")] == ["data/more/two.jsonl", "data/one.jsonl"]


def test_an_included_folder_leaves_out_runs_and_hidden_and_excluded_files(project):
    package = Package()
    package.include(Path(), ["tools/", "*.yaml"])
    assert shipped(package) == {"one.jsonl", "notes.txt", "limits.txt"}


def test_an_input_that_is_too_large_to_ship_keeps_its_path(project, tiny, monkeypatch, caplog):
    caplog.set_level("INFO", "rlray")
    package = Package()
    monkeypatch.setattr(package_module, "MAX_BYTES", sum(f.stat().st_size for f in package.files.values()) + 100_000)
    assert package.take(Config(**project.to_dict() | {"model": tiny})).model == str(tiny)
    assert "the cluster must have it at the same path" in caplog.text
    assert "config.json" not in shipped(package)
    with pytest.raises(UserError, match="too large to ship"):
        package.include(tiny)


def test_an_editable_checkout_is_shipped_in_full_even_beside_an_included_folder(project, monkeypatch):
    source = Path("mylib/src/mylib")
    source.mkdir(parents=True)
    for name in ("__init__", *(f"part{number}" for number in range(600))):
        (source / f"{name}.py").write_text("import mylib")
    Path("own.py").write_text("import mylib")
    monkeypatch.syspath_prepend(source.parent.absolute())
    package = Package()
    package.include(Path())
    package.take(load_config("run.yaml", ["env.reward=own.py:score"]))
    assert {"mylib/__init__.py", "mylib/part599.py"} <= package.files.keys()
