"""Users' values and containers, before any schema: how each is read, cast and encoded."""
