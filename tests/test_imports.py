"""Who may import whom. `lint-imports` checks the layers within the two packages."""

import ast
import re
import sys

import pytest

from tests.support.clm_job import ROOT


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            yield from (part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and part.value)


@pytest.mark.parametrize(("package", "forbidden"), [("engines", {"finetune"}), ("finetune", set())])
def test_engines_never_imports_finetune_and_neither_imports_what_is_not_installed(package, forbidden):
    imports = [(path, str(name)) for path in (ROOT / package).rglob("*.py") for name in imported_by(path)]
    assert len(imports) > 500
    assert [pair for pair in imports if pair[1].split(".")[0] in {*forbidden, "benchmarks", "tests"}] == []


def test_no_file_beside_the_jobs_hides_a_standard_module():
    """Launching finetune/clm.py puts its folder first on the path."""
    assert not {path.stem for path in (ROOT / "finetune").iterdir()} & sys.stdlib_module_names


def imports_of_the_tests():
    paths = (ROOT / "tests").rglob("*.py")
    return [(path.relative_to(ROOT), str(name)) for path in paths for name in imported_by(path)]


def test_no_test_imports_another_test_file():
    """What two files share belongs in tests/support."""
    pattern = re.compile(r"tests\.(\w+\.)*(test_\w+|conftest)\b")
    assert [(path, name) for path, name in imports_of_the_tests() if pattern.match(name)] == []


def test_only_the_tests_of_the_benchmarks_import_them():
    folders = {path.parts[1] for path, name in imports_of_the_tests() if name.split(".")[0] == "benchmarks"}
    assert folders == {"benchmarks"}
