"""Acts on a module once someone imports it, so that torch is seeded without being loaded."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], object]

import_actions: dict[str, Action] = {}
"""What waits for a module, by its name."""


class _Finder:
    """Finds nothing itself: it appends the pending action to the real loader's work."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        action = import_actions.pop(name, None)
        if action is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            # Libraries look for a module without importing it, so the action stays pending.
            import_actions[name] = action
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and name in import_actions:
                import_actions.pop(name)(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def when_imported(name: str, action: Action) -> None:
    """Call `action(module)` now if it is loaded, else on its import. A later action replaces it."""
    if module := sys.modules.get(name):
        action(module)
        return
    import_actions[name] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
