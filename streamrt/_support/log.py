"""Logging through structlog, without configuring it or paying for its import up front."""

import logging
import sys
from typing import Any


def _configured() -> Any:
    """Return the application's logger, or None if it has not set structlog up."""
    if "structlog" not in sys.modules:
        return None
    import structlog

    return structlog.get_logger("streamrt") if structlog.is_configured() else None


def debug(event: str, **fields: object) -> None:
    """Log a detail, for applications that configured structlog."""
    if logger := _configured():
        logger.debug(event, **fields)


def warning(event: str, **fields: object) -> None:
    """Log something that the user should see, whether or not they configured logging."""
    import structlog

    # Left alone, structlog prints to stdout, which belongs to the program.
    logger = _configured() or structlog.wrap_logger(
        logging.getLogger("streamrt"),
        processors=[
            structlog.dev.ConsoleRenderer(
                colors=False, exception_formatter=structlog.dev.plain_traceback
            )
        ],
    )
    logger.warning(event, **fields)
