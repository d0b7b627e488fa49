"""The README and the manual, against the code that they describe. Nothing here needs torch or Ray."""

import ast
import builtins
import re
import shlex
import subprocess
import symtable
import textwrap
from pathlib import Path

import pytest

import rlray
from rlray.cli import make_parser
from rlray.config import check_trainable, load_config
from rlray.config.load import settings
from rlray.config.yaml_text import parse_yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1 *$", re.M | re.S)
REQUIRED = {"model": "org/model", "output": "runs/a", "env": "{url: 'http://a'}"}
KEYS = {key for key, _, _ in settings()}
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}
TARGETS = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))
GUIDES_CONFIGS = dict(re.findall(r"```yaml\n# (\S+)\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.S))

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks():
    """Each fenced block of each page, as the test parameters `kind` and `text`."""
    for page in PAGES:
        text = page.read_text()
        for found in FENCED.finditer(text):
            line = text.count("\n", 0, found.start()) + 1
            yield pytest.param(found[2], textwrap.dedent(found[3]), id=f"{page.name}:{line}")


def prose(page):
    """A page without its fenced blocks."""
    return FENCED.sub("", page.read_text())


def spans(text):
    """The pieces of inline code in a text."""
    return re.findall(r"`([^`]+)`", text)


def first_column(page, heading):
    """The code in the first column of the first table under a heading."""
    section = prose(ROOT / "docs" / page).split(f"\n## {heading}\n")[1]
    rows = re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines()[2:]
    first_cells = [row.split("|")[1] for row in rows]
    return spans(" ".join(first_cells))


def anchors(page):
    """The anchors that GitHub gives a page's headings. It numbers a repeated one, and no link should rely on that."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def source_of(module):
    """The file of one of the project's modules, or None."""
    path = ROOT.joinpath(*module.split("."))
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


def bound_names(table):
    return {each.get_name() for each in table.get_symbols() if each.is_assigned() or each.is_imported()}


def global_names(table):
    own = {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
    return own.union(*map(global_names, table.get_children()))


def exists(dotted):
    """Whether this is a module of the project or a name in one. The source is read, since an import may load torch."""
    module, _, name = dotted.rpartition(".")
    if source_of(dotted):
        return True
    file = source_of(module) if module else None
    return file is not None and name in bound_names(symtable.symtable(file.read_text(), str(file), "exec"))


def is_setting(key):
    """Whether this is a config key, a group of keys, or an entry of a key that holds a mapping."""
    key = {"env.rows": "env.path", "env.eval_rows": "env.eval_path"}.get(key, key)  # Python's tables stand for files.
    return any(f"{known}.".startswith(f"{key}.") or key.startswith((f"{known}.", f"{known}[]")) for known in KEYS)


def check_programs(line):
    for target in re.findall(r"(?:^|\s)make ([\w-]+)", line):
        assert target in TARGETS, f"the Makefile has no target {target}"
    for module in re.findall(r"python -m ([\w.]+)", line):
        assert source_of(module) or module.startswith("vllm."), f"there is no module {module}"


def check_yaml(text, folder):
    given = parse_yaml(text, "the block")
    missing = "".join(f"{key}: {value}\n" for key, value in REQUIRED.items() if key not in given)
    (folder / "config.yaml").write_text(missing + text)
    check_trainable(load_config(folder / "config.yaml"))


def check_python(text, folder):
    compile(text, "the block", "exec")
    table = symtable.symtable(text, "the block", "exec")
    undefined = global_names(table) - bound_names(table) - set(dir(builtins))
    assert not undefined, f"the block never defines {undefined}"
    names = re.findall(r"\brlray\.\w+", text)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
    for name in names:
        assert not name.startswith("rlray.") or exists(name), f"there is no {name}"


def check_shell(text, folder):
    syntax = subprocess.run(["bash", "-n"], input=text, text=True, capture_output=True)
    assert not syntax.returncode, syntax.stderr
    for line in text.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        check_programs(" ".join(words))
        for file in re.findall(r"\bdeploy/[\w/]+\.\w+", line):
            assert (ROOT / file).is_file(), f"there is no {file}"
        # The command may follow variables or `sbatch`. After `secret`, the word is the name of a Kubernetes object.
        if "rlray" in words and "kubectl" not in line:
            check_command(words[words.index("rlray") + 1 :], folder)


def check_command(words, folder):
    """As in `rlray.cli.main`, overrides may follow an option. An unknown option is refused as a bad override."""
    arguments, rest = make_parser().parse_known_args(words)
    if "overrides" in arguments:
        source = arguments.config
        if source in GUIDES_CONFIGS:
            source = folder / source
            source.write_text(GUIDES_CONFIGS[arguments.config])
        check_trainable(load_config(source, [*arguments.overrides, *rest]))
    else:
        assert not rest, f"the command does not take {rest}"


def check_text(text, folder):
    """A `text` block holds a diagram, a formula or a program's output, and no code."""
    assert not re.search(r"^(rlray|make|python|import|from) ", text, re.M), "this is code, so name its language"


CHECKS = {"yaml": check_yaml, "python": check_python, "sh": check_shell, "text": check_text}


def check_block(kind, text, folder):
    assert kind in CHECKS, f"no check is known for a block of the kind {kind!r}"
    CHECKS[kind](text, folder)


@pytest.mark.parametrize(("kind", "text"), list(blocks()))
def test_a_fenced_block_is_valid(kind, text, tmp_path):
    check_block(kind, text, tmp_path)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("", "anything", "no check is known"),
        ("toml", "a = 1", "no check is known"),
        ("text", "rlray train quickstart", "name its language"),
        ("yaml", "train: {learning_rate: 1}", "Unknown key"),
        ("yaml", "env: {path: rows.jsonl}", "needs a reward"),
        ("python", "def f(:", "syntax"),
        ("python", "def f():\n    return random.random()", "never defines"),
        ("python", "from rlray import Trainer", "no rlray.Trainer"),
        ("python", "from rlray.algorithms.loss import Gain", "no rlray.algorithms.loss.Gain"),
        ("python", "import rlray\nrlray.fit()", "no rlray.fit"),
        ("sh", "make && (", "syntax"),
        ("sh", "make tests", "no target"),
        ("sh", "python -m benchmarks.nothing", "no module"),
        ("sh", "kubectl apply -f deploy/nothing.yaml", "no deploy/nothing.yaml"),
        ("sh", "rlray fit quickstart", "^2$"),
        ("sh", "rlray status runs/a --yaml", "does not take"),
        ("sh", "A=1 rlray train quickstart \\\n  train.steps=0", "train.steps"),
    ],
)
def test_a_wrong_block_is_caught(kind, text, message, tmp_path):
    with pytest.raises((AssertionError, rlray.UserError, SyntaxError, SystemExit), match=message):
        check_block(kind, text, tmp_path)


@each_page
def test_no_fence_escapes_the_checks(page):
    assert not re.search("```|~~~", prose(page))


@each_page
def test_the_targets_modules_and_test_files_named_in_the_text_exist(page):
    for span in spans(prose(page)):
        check_programs(span)
        for path in re.findall(r"\btests/[\w/.]+", span):
            assert (ROOT / path).exists(), f"there is no {path}"


@each_page
def test_the_settings_and_python_names_in_the_text_exist(page):
    for span in spans(prose(page)):
        found = re.match(r"(\w+)\.[\w.]+", span)
        if not found:
            continue
        dotted = found[0]
        first_part = found[1]
        if first_part == "rlray":
            assert exists(dotted), f"there is no {dotted}"
        elif first_part in SECTIONS and not dotted.endswith((".jsonl", ".py", ".yaml")):
            assert is_setting(dotted), f"there is no setting {dotted}"


@pytest.mark.parametrize("heading", ["From TRL and verl", "From TorchRL"])
def test_other_libraries_are_mapped_to_settings_and_names_that_exist(heading):
    ours = first_column("porting.md", heading)
    assert ours
    assert not [name for name in ours if name not in KEYS and not exists(name)]


def test_the_table_of_the_python_interface_has_exactly_the_public_names():
    documented = [span.partition("(")[0] for span in first_column("python.md", "The Python interface")]
    assert sorted(documented) == sorted(rlray.__all__)


def definitions(file):
    """The functions and classes of a source file, and each method as `Class.method`."""
    names = set()
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        if isinstance(node, ast.ClassDef):
            methods = [part for part in node.body if isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef)]
            names.update(f"{node.name}.{method.name}" for method in methods)
    return names


@pytest.mark.parametrize("heading", ["One trajectory", "One weight update"])
def test_each_name_in_the_tour_of_the_code_is_defined_in_a_file_beside_it(heading):
    section = prose(ROOT / "docs" / "architecture.md").split(f"\n### {heading}\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| \d+ \|(.*)\|(.*)\|$", section, re.M)
    assert rows
    for files, text in rows:
        defined = set()
        for file in spans(files):
            defined |= definitions(ROOT / "rlray" / file)
        assert set(spans(text)) - defined == set()


@each_page
def test_relative_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), f"{link} leads to no file"
        assert not anchor or anchor in anchors(target), f"{link} leads to no heading"


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES if page.name != "configuration.md") <= 18_000


def test_the_readme_links_to_every_page():
    assert not [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in prose(PAGES[0])]
