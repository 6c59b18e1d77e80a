from support.stage import a, backend, cache, serve

__all__ = ["a", "backend", "cache", "serve"]
