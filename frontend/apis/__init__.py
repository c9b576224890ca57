"""The wire dialects. Each parses requests and writes responses, and knows nothing of HTTP."""
