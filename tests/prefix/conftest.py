from support.stage import a, b, backend, c, cache, serve

__all__ = ["a", "b", "backend", "c", "cache", "serve"]
