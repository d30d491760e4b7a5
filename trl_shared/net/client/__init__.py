"""A remote ring: each method is a request to a server."""
