import pytest
from discovery.stage import Follower, Stage

from fallback_ladder.rungs.discovery import cluster, dns, mirror
from support.stage import backend, serve

__all__ = ["backend", "serve"]


@pytest.fixture
def stage(kube, monkeypatch):
    stage = Stage(kube)
    monkeypatch.setenv("KUBECONFIG", str(kube.write_kubeconfig({"token": kube.token}, stage.namespace)))
    yield stage
    stage.clear()


@pytest.fixture
async def following(monkeypatch):
    """Start discovery, by default of app=llm, with its pauses shortened."""
    monkeypatch.setattr(mirror, "LAST_RETRY_SECONDS", 0.25)
    monkeypatch.setattr(cluster, "INQUIRY_SECONDS", 0.2)
    monkeypatch.setattr(cluster, "INQUIRY_REST_SECONDS", 0.05)
    monkeypatch.setattr(dns, "POLL_SECONDS", 0.01)
    followers = []

    def start(**config):
        followers.append(Follower(**(config if "dns" in config else {"selector": {"app": "llm"}} | config)))
        return followers[-1]

    yield start
    for follower in followers:
        await follower.stop()
    assert not mirror._mirrors
