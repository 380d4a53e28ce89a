"""Stands between a program and a test server on loopback, to delay, count or hold back what passes."""

import asyncio
import threading
from contextlib import suppress
from functools import partial

from sqlalchemy import make_url


class Proxy:
    def __init__(self, url, round_trip=0.0):
        self.target = make_url(url).port
        self.round_trip = round_trip
        self.requests = 0
        self.held = set()  # "requests", "replies" or both; held bytes go through afterwards, as TCP's would
        self.breaks = lambda: False  # asked before each reply is passed on
        self._url = url

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._connect, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = self._url.replace(f":{self.target}/", f":{self.port}/")
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        async def stop():
            self._server.close()
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _connect(self, from_client, to_client):
        with suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target)
            await asyncio.gather(
                self._pass(from_client, to_server, "requests"), self._pass(from_server, to_client, "replies")
            )
        to_client.close()

    async def _pass(self, source, sink, direction):
        read = self._delayed(source) if self.round_trip else partial(source.read, 1 << 20)
        try:
            while data := await read():
                self.requests += direction == "requests"
                while direction in self.held:
                    await asyncio.sleep(0.01)
                if direction == "replies" and self.breaks():
                    break
                sink.write(data)
                await sink.drain()
        finally:
            sink.close()

    def _delayed(self, source):
        """Like a long wire, it takes in more while earlier bytes are on their way."""
        arrived = asyncio.Queue()

        async def take_in():
            with suppress(OSError):
                while data := await source.read(1 << 20):
                    arrived.put_nowait((self._loop.time() + self.round_trip / 2, data))
            arrived.put_nowait((0, b""))

        async def read():
            due, data = await arrived.get()
            await asyncio.sleep(due - self._loop.time())
            return data

        read.taking_in = asyncio.create_task(take_in())  # the loop holds its tasks only weakly
        return read
