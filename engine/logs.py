"""The log format of all processes."""

import logging

ACTIVITY_LOGGER = "vergence.activity"  # a line for each request, and the periodic statistics


def configure_logging(level: int | str, handler: logging.Handler | None = None) -> None:
    """At INFO, activity is hidden until `show_activity`: it would bury a progress bar or chat."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)-7s %(message)s",
        datefmt="%H:%M:%S",
        handlers=[handler or logging.StreamHandler()],
    )
    logger = logging.getLogger("vergence")
    logger.setLevel(level)
    if logger.level == logging.INFO:
        logging.getLogger(ACTIVITY_LOGGER).setLevel(logging.WARNING)


def show_activity() -> None:
    logging.getLogger(ACTIVITY_LOGGER).setLevel(logging.NOTSET)
