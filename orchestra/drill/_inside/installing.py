"""Puts the drill to work in a process that has just imported `orchestra`."""

from orchestra.drill._inside import detours, ranks, services
from orchestra.drill._inside.twins import Twins
from orchestra.drill._orders import Orders
from orchestra.support import when_imported


def install() -> None:
    orders = Orders.from_environment()
    ranks.refuse_several(orders.folder)
    twins = Twins(orders.folder)
    detours.install(twins)
    services.install(orders.folder)

    def watch(_: object) -> None:
        # Only now, so that NumPy is loaded no earlier than the script would load it.
        from orchestra.drill._inside import probe

        probe.install(orders, twins)

    when_imported("orchestra.lifecycle", watch)
