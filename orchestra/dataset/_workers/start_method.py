"""How worker processes are started, and what that asks of a script."""

import multiprocessing
from typing import Any

from orchestra.dataset._context import describe


def start_method() -> str:
    """Return the one that `multiprocessing` is set to, without settling that setting."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def main_guard_advice(method: str | None = None) -> str:
    if (method := method or start_method()) == "fork":
        return ""
    return (
        f"Under the start method {method!r}, workers import the script again, so it must start "
        'its work under `if __name__ == "__main__":`. Add that guard if it has none, or use no '
        "worker processes."
    )


def failed_start(loader: Any, error: Exception) -> str | None:
    """Explain an error before a torch DataLoader's first batch, if a missing guard gives such."""
    has_died = isinstance(error, EOFError | ConnectionError) or "exited unexpectedly" in str(error)
    workers = getattr(loader, "num_workers", 0)
    if not (has_died and workers):
        return None
    context = getattr(loader, "multiprocessing_context", None)
    advice = main_guard_advice(context and context.get_start_method())
    return f"{describe(error).rstrip('.')}. {advice}" if advice else None
