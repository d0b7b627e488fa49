"""An MCP server for the tests: over stdio, or with a port over HTTP behind a token. Some tools inject faults."""

import asyncio
import os
import sys

import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from starlette.responses import Response

server = MCPServer("notes", log_level="CRITICAL")
state = {"count": 0, "busy": False}


@server.tool()
def count(by: int = 1) -> int:
    """Counts up."""
    state["count"] += by
    return state["count"]


@server.tool()
def variable(name: str) -> list:
    return [os.environ.get(name, "unset"), Image(data=b"", format="png")]


@server.tool()
async def fault(kind: str) -> str:
    if kind == "exit":
        os._exit(1)
    state["busy"] = kind == "busy"
    await asyncio.sleep(60 if kind == "hang" else 0)
    return str(os.getpid())


async def guarded(scope, receive, send):
    """The HTTP app behind a check of the token. After the fault `busy`, it refuses one request."""
    if scope["type"] == "http" and (b"authorization", b"Bearer a-secret-of-the-tests") not in scope["headers"]:
        await Response(status_code=401)(scope, receive, send)
    elif state["busy"]:
        state["busy"] = False
        await Response(status_code=503)(scope, receive, send)
    else:
        await app(scope, receive, send)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        app = server.streamable_http_app()
        uvicorn.run(guarded, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
    else:
        server.run()
