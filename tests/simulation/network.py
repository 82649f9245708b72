"""Calls to the coordinator and appends to the log, either of which may be lost, late or repeated."""

import asyncio
from functools import partial

from rollbook.infra.rpc.wire import methods_of
from rollbook.pipeline.queue import Queue
from rollbook.schemas.errors import RollbookError, UnavailableError
from tests.support.fakes import MemoryLog

_METHODS = methods_of(Queue)
_POLLS = {"lease", "batch", "heartbeat", "demand", "versions", "starved", "retry", "status", "evaluations_due"}
_ANSWER_SECONDS, _LONGEST_POLL_SECONDS, _PATIENCE_SECONDS = 0.1, 0.3, 3.0


class SharedLog(MemoryLog):
    """As on Kafka, any process may append, and a record that was sent again may be stored twice, even much later."""

    def __init__(self, world, faults):
        super().__init__()
        self._world, self._faults, self.times = world, faults, []

    def append(self, record):
        world, faults = self._world, self._faults
        faults.hand_off("begins an append")
        world.sleep(faults.latency())
        if faults.disk_is_full():
            if world.random.random() < 0.3:
                self._store(record)
            raise UnavailableError(f"cannot write to {self.name}: the disk is full")
        if faults.strikes("repeated record"):
            world.after(world.random.choice([0, faults.lateness()]), self._store, record)
            world.sleep(faults.latency())
        offset = self._store(record)
        faults.hand_off("ends an append")
        world.sleep(faults.latency())
        return offset

    def _store(self, record):
        self.records.append(record)
        self.times.append(self._world.now)
        return len(self.records) - 1


class _Call:
    def __init__(self, name, arguments, client, server):
        self.name, self.arguments, self.client, self.server = name, arguments, client, server
        self.future, self.handler = client.loop.create_future(), None

    def settle(self, outcome):
        if not self.future.done():
            (self.future.set_exception if isinstance(outcome, Exception) else self.future.set_result)(outcome)


class Network:
    def __init__(self, world, faults, oracle):
        self._world, self._faults, self._oracle = world, faults, oracle
        self._coordinators = {}

    def serve(self, process, coordinator):
        self._coordinators[process] = coordinator

    def locate(self):
        """The last to post its address, which may be one that was replaced. Those that live post theirs again."""
        return next((process for process in reversed(self._coordinators) if not process.dead), None)

    def send(self, call):
        self._carry("request", call, call.server, self._receive, call)

    def hang_up(self, call):
        """The server cancels the handler of a caller that has gone, once it notices."""
        if call.handler and not self._faults.strikes("lost hang-up"):
            self._world.after(self._faults.latency(), call.server.loop.call_soon_threadsafe, call.handler.cancel)

    def _carry(self, kind, call, process, action, *arguments):
        world, faults = self._world, self._faults
        deliver = partial(process.loop.call_soon_threadsafe, action, *arguments)
        if kind == "request" and faults.strikes("repeated request"):
            world.after(faults.lateness(), deliver)
        if not faults.strikes(f"lost {kind}"):
            held = max(world.now, call.client.cut_off_until, call.server.cut_off_until) - world.now
            world.after(held + (faults.lateness() if faults.strikes(f"late {kind}") else faults.latency()), deliver)

    def _receive(self, call):
        call.handler = call.server.loop.create_task(self._handle(call))

    async def _handle(self, call):
        try:
            outcome = await getattr(self._coordinators[call.server], call.name)(**call.arguments)
        except RollbookError as error:
            outcome = error
        except Exception as error:
            self._world.violate(f"the coordinator raised {error!r} in {call.name}")
            return
        else:
            self._oracle.revealed(call.name, call.arguments, outcome)
        if outcome or call.name not in _POLLS:
            self._faults.hand_off(f"answers {call.name}")
        self._carry("reply", call, call.client, call.settle, outcome)


class RemoteQueue:
    """Implements `Queue` as `infra.rpc` does: it repeats a call that gets no answer, to whoever serves by then."""

    def __init__(self, network, process, faults, oracle):
        self._network, self._process, self._faults, self._oracle = network, process, faults, oracle
        self._server = None

    def __getattr__(self, name):
        return lambda *values, **named: self._call(name, _METHODS[name].bind(values, named))

    async def _call(self, name, arguments):
        self._oracle.offered(name, arguments)
        if "wait" in arguments:
            arguments["wait"] = min(arguments["wait"], _LONGEST_POLL_SECONDS)
        if name not in _POLLS:
            self._faults.hand_off(f"calls {name}")
        loop, deadline, pause = self._process.loop, None, 0.02
        while True:
            try:
                result = await self._attempt(name, arguments)
            except UnavailableError:
                self._server, deadline = None, deadline or loop.time() + _PATIENCE_SECONDS
                if loop.time() >= deadline:
                    raise
            else:
                if result or name not in _POLLS:
                    self._faults.hand_off(f"hears the answer to {name}")
                return result
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.25)

    async def _attempt(self, name, arguments):
        self._process.world.check_alive()
        self._server = self._server or self._network.locate()
        if not self._server or self._server.dead:
            raise UnavailableError("the coordinator is not running")
        call, seconds = _Call(name, arguments, self._process, self._server), arguments.get("wait", 0) + _ANSWER_SECONDS
        timer = self._process.loop.call_later(seconds, call.settle, UnavailableError("the coordinator did not answer"))
        self._network.send(call)
        try:
            return await call.future
        except BaseException:
            self._network.hang_up(call)
            raise
        finally:
            timer.cancel()
