"""The HTTP transport: the server, its routes and middleware, bodies and event streams."""
