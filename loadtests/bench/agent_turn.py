"""An agent's turn, with 20 tools and 100 calls with their results, as a load for the benchmark."""

from typing import Any

from fallback_ladder.rungs.codec import dumps

TOOLS, CALLS = 20, 100
_PROSE = "Read the file before you change it, keep each edit small, and say what you ran. "
_SOURCE = (
    'def trim(lamp: dict[str, int]) -> None:\n    if lamp["wick"] > 2:  # too long\n        log(f"cut {lamp}")\n\n'
)


def agent_turn(opening: str) -> dict[str, Any]:
    """About 420 kB as JSON. The results are source code, which is full of characters that JSON has to escape."""
    messages: list[Any] = [{"role": "system", "content": _PROSE * 100}, {"role": "user", "content": opening}]
    for number in range(CALLS):
        function = {"name": f"tool_{number % TOOLS}", "arguments": dumps({"path": f"src/part_{number}.py"}).decode()}
        call = {"id": f"call_{number:024}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "I will read the next file.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": _SOURCE * 32})
    fields = {f"field_{number}": {"type": "string", "description": _PROSE} for number in range(5)}
    described = {"description": _PROSE * 4, "parameters": {"type": "object", "properties": fields}}
    tools = [{"type": "function", "function": {"name": f"tool_{number}", **described}} for number in range(TOOLS)]
    return {"messages": messages, "tools": tools}
