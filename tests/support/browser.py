"""A real Chromium that can reach nothing but loopback."""

from contextlib import asynccontextmanager

import pytest_asyncio
from playwright.async_api import async_playwright

from support.tools import program


@asynccontextmanager
async def chromium():
    async with async_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield await playwright.chromium.launch(executable_path=program("chromium"), args=[loopback_only])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as launched:
        yield launched
