"""The processes that hold the model and run its steps."""

from ..engine import moved  # noqa: F401  (importing it installs the finder)
