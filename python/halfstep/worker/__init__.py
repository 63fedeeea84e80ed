"""A script's side of the worker protocol, apart from what it trains. Nothing here is public."""
