"""What keeps the algorithms easy to read, and the engine free of them."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import plfed
from plfed import algorithms
from tests.algorithms.catalogue import ALGORITHMS

PACKAGE = Path(plfed.__file__).parent
DOCS = Path(__file__).parents[2] / "docs/algorithms.md"


def test_the_trainer_and_the_engine_name_no_algorithm():
    """Not in a name, a message, a docstring or a comment. "Local" is also a word, so only its use in code counts."""
    names = "|".join(kind.__name__ for kind in ALGORITHMS if kind is not algorithms.Local)
    pattern = re.compile(rf"\b({names})\b|\bLocal\(|plfed\.algorithms\.\w", re.IGNORECASE)
    files = [PACKAGE / "trainer.py", *(PACKAGE / "engine").rglob("*.py"), *(PACKAGE / "runs").rglob("*.py")]
    assert len(files) > 20
    assert [(file.name, found[0]) for file in files for found in pattern.finditer(file.read_text())] == []


@pytest.mark.parametrize("kind", [algorithms.FedRep, algorithms.Ditto, algorithms.FedProx])
def test_the_file_is_under_60_lines_without_its_docstrings(kind):
    source = Path(inspect.getfile(kind)).read_text()
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef)
    docstrings = [n.body[0] for n in ast.walk(ast.parse(source)) if isinstance(n, documented) and ast.get_docstring(n)]
    assert len(source.splitlines()) - sum(node.end_lineno - node.lineno + 1 for node in docstrings) < 60


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_every_argument_is_documented(kind):
    section = re.search(rf"^### [^\n]*\b{kind.__name__}\b.*?(?=^##)", DOCS.read_text(), re.DOTALL | re.MULTILINE)[0]
    for name in inspect.signature(kind.__init__).parameters.keys() - {"self"}:
        assert f"    {name}: " in kind.__doc__
        assert f"`{name}" in section or name in ("epochs", "steps", "reducer", "server_optimizer")
