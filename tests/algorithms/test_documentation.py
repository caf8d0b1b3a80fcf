"""What lets a user read the algorithms, and write one as they are written."""

import ast
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

import pytest

from plfed import algorithms, models
from tests.algorithms.catalogue import ALGORITHMS, ON_ADAPTERS

PAGE = (Path(__file__).parents[2] / "docs/algorithms.md").read_text()


@pytest.mark.parametrize(
    "module", sorted({kind.__module__ for kind in ALGORITHMS + ON_ADAPTERS} | {"plfed.algorithms.averaging"})
)
def test_whatever_an_algorithm_imports_is_public(module):
    nodes = ast.walk(ast.parse(inspect.getsource(sys.modules[module])))
    own = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("plfed")]
    assert {name.name for node in own for name in node.names} <= {*algorithms.__all__, *models.__all__}


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_every_argument_is_documented(kind):
    section = re.search(rf"^## [^\n]*\b{kind.__name__}\b.*?(?=^#)", PAGE, re.DOTALL | re.MULTILINE)[0]
    for name in inspect.signature(kind.__init__).parameters.keys() - {"self"}:
        assert f"    {name}: " in kind.__doc__
        assert f"`{name}" in section or name in ("epochs", "steps", "reducer", "server_optimizer")


def test_a_released_model_keeps_the_path_that_stored_exports_know_it_by():
    released = json.loads((Path(__file__).parents[1] / "fixtures/release-67fb4ec/names.json").read_text())
    for path in (name for name in released if name.startswith("plfed.models.")):
        assert pkgutil.resolve_name(path).__module__ == path.partition(":")[0]
