"""A package, so that the browser closes, and frees the event loop, after the last test here."""
