"""A web server on loopback, with one thumbnail and with URLs that never answer."""

import asyncio
from typing import Self

from aiohttp import web

from ..photos import new_photo
from ..server import HOST


class ImageHost:
    async def __aenter__(self) -> Self:
        thumbnail = new_photo(0, (64, 64))

        async def serve(request: web.Request) -> web.Response:
            if request.match_info["name"] != "thumbnail":
                await asyncio.Event().wait()  # until the client leaves
            return web.Response(body=thumbnail)

        app = web.Application()
        app.router.add_get("/{name}", serve)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, 0, backlog=512).start()
        self._url = f"http://{HOST}:{self._runner.addresses[0][1]}"
        self.thumbnail_url = f"{self._url}/thumbnail"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    def stalling_url(self, name: str) -> str:
        return f"{self._url}/{name}"
