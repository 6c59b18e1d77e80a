import pytest

from support.dialects import APIS
from support.stage import a, b, backend, cache, serve

__all__ = ["a", "b", "backend", "cache", "serve"]


@pytest.fixture(params=APIS, ids=repr)
def api(request):
    return request.param
