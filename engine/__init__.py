"""Scheduling, and the protocol that the processes share. Never imports torch."""

from . import moved  # noqa: F401  (importing it installs the finder)
