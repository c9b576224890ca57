"""A request's life: admission, submission to the core, resumption, and reading its output."""
