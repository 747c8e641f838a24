"""A package uses of another only what that one declares. import-linter checks the direction."""

import ast
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "orchestra"


def declared(module):
    """Return the names in a module's `__all__`; or without one, those that have no underscore."""
    path = SOURCE.joinpath(*module.split(".")[1:])
    tree = ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )
    for node in tree.body:
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "__all__":
            return set(ast.literal_eval(node.value)).__contains__
    return lambda name: not name.startswith("_")


def undeclared_imports(source, own_package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported = [alias.name.rpartition(".")[::2] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported = [(node.module, alias.name) for alias in node.names]
        else:
            continue
        for module, name in imported:
            root, package, *inside = [*module.split("."), name]
            if root == "orchestra" and inside and package not in (own_package, "_version"):
                is_offered = inside[0] == "internal" or declared(f"{root}.{package}")(inside[0])
                if not (is_offered and (len(inside) == 1 or declared(module)(name))):
                    yield f"{module}.{name}"


def test_packages_use_only_what_the_others_declare():
    found = [
        (str(path.relative_to(SOURCE)), name)
        for path in SOURCE.rglob("*.py")
        for name in undeclared_imports(path.read_text(), path.relative_to(SOURCE).parts[0])
    ]
    assert found == []


def test_a_private_module_and_an_unlisted_name_are_found():
    source = "from orchestra.core._fold import Fold\nfrom orchestra.core import Fold, _fold"
    assert list(undeclared_imports(source, "training")) == [
        "orchestra.core._fold.Fold",
        "orchestra.core._fold",
    ]
    assert list(undeclared_imports(source, "core")) == []
