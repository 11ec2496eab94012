"""Logging: readable on a terminal, JSON anywhere else, always on standard error."""

import logging
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger, Processor

_level_to_set: int | None = None


class _Log:
    """Imports structlog at the first message. That takes a sixth of a command's time, and most commands log nothing."""

    def __getattr__(self, method: str) -> Any:
        global _level_to_set
        import structlog

        if _level_to_set is not None:
            _configure(_level_to_set)
            _level_to_set = None
        return getattr(structlog.get_logger(), method)


log = cast("FilteringBoundLogger", _Log())


def configure_logging(level: int = logging.INFO) -> None:
    global _level_to_set
    _level_to_set = level
    # Libraries log URLs, some of which are secret. Their failures reach us as exceptions.
    logging.getLogger().addHandler(logging.NullHandler())


def _configure(level: int) -> None:
    import structlog

    class Logger(structlog.WriteLogger):
        def msg(self, message: str) -> None:
            # A log on a full disk must not stop the alerts.
            with suppress(OSError):
                super().msg(message)

        debug = info = warning = error = critical = exception = msg

    processors: list[Processor] = [structlog.processors.add_log_level]
    if sys.stderr.isatty():
        # Values are shown through repr, which keeps escape codes in outside text from reaching the terminal.
        plain = structlog.dev.plain_traceback
        renderer = structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=plain)
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), renderer]
    else:
        processors += [
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    logger = Logger(sys.stderr)
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: logger,
    )
