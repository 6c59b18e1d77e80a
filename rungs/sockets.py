"""Ending an asyncio stream."""

import asyncio
from contextlib import suppress


async def abort(writer: asyncio.StreamWriter) -> None:
    """Drop what is unsent. Also take the error that ended it, which the garbage collector might otherwise log."""
    writer.transport.abort()
    with suppress(OSError):
        await writer.wait_closed()
