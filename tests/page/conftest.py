from support.stage import backend, cache, serve

__all__ = ["backend", "cache", "serve"]
