from support.stage import a, b, backend, serve

__all__ = ["a", "b", "backend", "serve"]
