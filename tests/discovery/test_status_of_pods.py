"""The status page and `ladder status`, when every server is a pod on a real API server."""

import sys

import pytest
from page.sites import DiscoveredSite
from page.stories import SORRY, tell_every_story


@pytest.mark.skipif(sys.platform != "linux", reason="the pods need all of 127.0.0.0/8")
async def test_the_status_tells_the_truth_in_every_kind_of_trouble(stage, serve, backend):
    router = await serve({"sorry": SORRY})
    await tell_every_story(DiscoveredSite(router.url, router.path, backend, stage))
