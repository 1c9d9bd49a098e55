"""Starting the FiftyOne App, for this machine only."""

import socket
from contextlib import suppress
from typing import Any

from dino_extend.errors import DinoExtendError
from dino_extend.extras import require

LOOPBACK = "127.0.0.1"  # left to itself, FiftyOne listens on every address when it is in a container


def free_the_port(port: int) -> None:
    """Close this process's earlier App. Raise if another program has the port, as FiftyOne would take it over."""
    require("fiftyone").close_app()
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DinoExtendError(f"The App cannot use port {port}: {cause}. Choose another with --port.") from error


def launch_app(view: Any, port: int) -> Any:
    try:
        return require("fiftyone").launch_app(view, address=LOOPBACK, port=port)
    except require("fiftyone.core.service").ServiceListenTimeout as error:
        raise DinoExtendError(
            f"FiftyOne's App did not start on port {port} within a minute. "
            "If it printed no cause above, the machine may be too busy: try again."
        ) from error


def serve_until_interrupted(session: Any) -> None:
    try:
        with suppress(KeyboardInterrupt):
            session.wait(-1)  # by default, reloading the page could end it
    finally:
        require("fiftyone").close_app()
