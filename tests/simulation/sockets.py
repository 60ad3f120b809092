"""Calls into the daemon, in place of gRPC and of the Docker target's socket."""

import asyncio

from devplug import Refusal
from devplug.wire import rpc
from simulation.clock import Future


class Failed(Exception):
    """The call's error, or the loss of its connection."""


class Call:
    """What gRPC gives a handler."""

    def __init__(self, write=None):
        self.write = write

    def invocation_metadata(self):
        return ()

    async def abort(self, code, details):
        raise Failed(details)


class Server:
    def __init__(self, world, methods, path=None):
        self.methods, self.path = methods, path
        self._world, self._process = world, world.daemon.process
        self._closed, self._calls = Future(), set()
        world.daemon.servers.append(self)

    @property
    def listens(self):
        return not self._closed.done()

    async def call(self, method, *arguments):
        """The handler is cancelled when its caller leaves. An answer can be lost on its way."""
        if not self.listens:
            raise Failed("no one listens")
        self._calls.add(task := self._process.spawn(self.methods[method](*arguments)))
        task.add_done_callback(lambda _: task.cancelled() or _heard(task.exception()))
        try:
            await asyncio.wait([task, self._closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._calls.discard(task)
            task.cancel()
        if not task.done() or task.cancelled():
            raise Failed("the connection has closed")
        answer = task.result()
        await asyncio.sleep(0.001)
        if not self._process.alive and self._world.chance.random() < 0.5:
            raise Failed("the connection has closed")
        return answer

    def close(self):
        if self.listens:
            self._closed.set_result(None)

    async def stop(self, grace):
        if grace and self._calls:
            await asyncio.wait(self._calls, timeout=grace)
        self.close()
        self.path.unlink(missing_ok=True)


def _heard(error):
    """A refusal is no crash, even if its caller has left."""
    if error and not isinstance(error, Failed | Refusal):
        raise error


def replace_grpc(world, listening, call=None):
    """`listening` is told of each new server, and `call` answers the daemon's own calls."""

    async def listen(path, *services):
        path.touch()
        methods = {name: method for one in services for name, method in one.items()}
        listening(server := Server(world, methods, path))
        return server

    def byte_handlers(service, methods, streaming=""):
        def taking_messages(method):
            return lambda request, call: method(request.SerializeToString(), call)

        return {name: taking_messages(method) for name, method in methods.items()}

    rpc.byte_handlers = byte_handlers
    rpc.handlers, rpc.listen, rpc.call = lambda service, methods: methods, listen, call
