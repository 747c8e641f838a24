"""Puts the drill to work in a process that has just imported `orchestra`."""

from contextlib import AbstractContextManager
from typing import Any

from orchestra.drill._orders import Orders
from orchestra.drill._script import redirects, refusals, wrappers
from orchestra.drill._script.paths import ScratchPaths
from orchestra.support import sandbox


def install() -> None:
    if not (orders := Orders.from_environment()).visit:
        refusals.check_launcher(orders)
    sandbox.current = _Scratch(orders)


class _Scratch(sandbox.Sandbox):
    def __init__(self, orders: Orders) -> None:
        self._orders, self._paths = orders, ScratchPaths(orders.folder)
        redirects.redirect_python(self._paths)
        redirects.redirect_libraries(self._paths)
        redirects.redirect_services(orders.folder)

    def to_write(self, path: Any) -> Any:
        return redirects.led(self._paths.claim, path)

    def to_read(self, path: Any) -> Any:
        return redirects.led(self._paths.if_written, path)

    def around(self, run: Any) -> AbstractContextManager[object]:
        # These load NumPy.
        from orchestra.drill._script.probe import probed
        from orchestra.drill._script.visitor import visited

        wrappers.check_awaited_modules()
        if self._orders.visit:
            return visited(run, self._orders, self._paths)
        refusals.check_ranks(self._orders, run._arguments)
        return probed(run, self._orders, self._paths)
