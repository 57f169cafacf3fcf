"""A proxy on loopback that delays, stalls and cuts the connections that pass through it."""

import asyncio
import contextlib
import random
import threading


class Proxy:
    """``delay`` is added each way. Each chunk is then delayed more, stalled or cut, with the chances given."""

    def __init__(self, port, *, delay=0.0, seed=0, jitter=0.0, stall=0.0, cut=0.0, stall_for=1.0):
        self.target, self.delay, self.stall_for = port, delay, stall_for
        self.chances = {"cut": cut, "stall": stall, "jitter": jitter}
        self.faults = dict.fromkeys(self.chances, 0)
        self.recorded = None  # Set it to a dict, to keep the bytes of each direction of each connection.
        self.silent = False  # Swallows everything, a close included, as a pulled cable does.
        self._seeds = random.Random(seed)
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._ready.wait(30)
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.address = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._ready.set()
        await self._stop.wait()
        server.close()

    async def _relay(self, reader, writer):
        writers = [writer]
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
                writers.append(far_writer)
                await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        finally:
            for each in writers:
                each.transport.abort()

    async def _copy(self, reader, writer):
        chance, chunks, deaf = random.Random(self._seeds.random()), asyncio.Queue(), False

        async def read():
            with contextlib.suppress(OSError):
                while data := await reader.read(2**16):
                    chunks.put_nowait((self._loop.time() + self.delay, data))
                    if self.recorded is not None:
                        self.recorded[reader] = self.recorded.get(reader, b"") + data
            chunks.put_nowait((self._loop.time() + self.delay, b""))

        reading = asyncio.create_task(read())
        try:
            while True:
                due, data = await chunks.get()
                fault = next((name for name, p in self.chances.items() if chance.random() < p), None)
                if fault:
                    self.faults[fault] += 1
                extra = chance.uniform(0, {"stall": 2 * self.stall_for, "jitter": 0.02}.get(fault, 0))
                await asyncio.sleep(max(due - self._loop.time(), 0) + extra)
                deaf = deaf or self.silent
                if not deaf:
                    writer.write(data[: chance.randrange(len(data) + 1)] if fault == "cut" else data)
                if fault == "cut" or not data:
                    if not deaf:
                        writer.transport.abort() if data else writer.close()
                    return
        finally:
            reading.cancel()
