"""A loopback TCP proxy whose connections can be cut, stalled, or made to lose an acknowledgement."""

import asyncio
from contextlib import suppress


class Link:
    """All that lies between one client and its servers, with a listening port for each server."""

    def __init__(self):
        self._listeners, self._transports, self._tasks = [], set(), set()
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._refusing, self._last_words = False, None

    async def to(self, port):
        listener = await asyncio.start_server(lambda *client: self._serve(*client, port), "127.0.0.1", 0)
        self._listeners.append(listener)
        return listener.sockets[0].getsockname()[1]

    def cut(self):
        self._refusing = True
        for transport in self._transports:
            transport.abort()

    def cut_after(self, words):
        """The next request with these words reaches the server, but its answer is lost, and then the link is cut."""
        self._last_words = words

    @property
    def is_cut(self):
        return self._refusing

    def stall(self):
        """What is sent meanwhile arrives late, even if the sender has given up by then."""
        self._flowing.clear()

    def mend(self):
        self._refusing, self._last_words = False, None
        self._flowing.set()

    async def close(self):
        self.cut()
        self._flowing.set()
        for listener in self._listeners:
            listener.close()
        await asyncio.gather(*self._tasks)

    async def _serve(self, reader, writer, port):
        writers = [writer]
        self._tasks.add(task := asyncio.current_task())
        self._transports.add(writer.transport)
        try:
            if not self._refusing:
                answers, upstream = await asyncio.open_connection("127.0.0.1", port)
                writers.append(upstream)
                self._transports.add(upstream.transport)
                await asyncio.gather(self._carry(reader, upstream, writer), self._carry(answers, writer))
        except OSError:
            pass
        finally:
            self._tasks.discard(task)
            for each in writers:
                self._transports.discard(each.transport)
                each.transport.abort()

    async def _carry(self, reader, writer, client=None):
        with suppress(OSError):
            while not self._refusing and (data := await reader.read(65536)):
                await self._flowing.wait()
                if writer.is_closing():
                    break
                writer.write(data)
                if client and self._last_words and self._last_words in data:
                    self._refusing = True
                    client.transport.abort()
                await writer.drain()
        writer.close()
