"""Streams and events for CPU tensors that put work off as a GPU may, in an order that follows from a seed.

It keeps only CUDA's promises. A stream runs its work in order. An event stands for what its stream had been given when
it was recorded. Otherwise work may run at any call, or not until something waits for it, and it reads its arguments
only then.
"""

import contextlib
import functools
import random
import threading
import traceback
from collections import deque
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from kvcluster.integrations._vllm.routes import streams


class Launch(NamedTuple):
    stream: object
    name: str
    run: object


class Mark(NamedTuple):
    """The point at which a stream has done this much."""

    stream: object
    count: int


class Stream:
    def __init__(self, eagerness):
        self.eagerness, self.queue, self.num_done = eagerness, deque(), 0


class Event:
    def __init__(self, device):
        self._device, self._mark = device, None

    def record(self, stream):
        with self._device.turn():
            self._mark = Mark(stream, stream.num_done + len(stream.queue))

    def wait(self, stream):
        with self._device.turn():
            if self._device.obeys_wait():
                stream.queue.append(self._mark)

    def synchronize(self):
        with self._device.turn():
            if self._device.obeys_wait():
                self._device.reach(self._mark)


class DeferredDevice:
    """It takes the place of `torch.cuda`. Without a seed, it does nothing until it must.

    A wait is ignored if all functions of `ignored_wait` are among its callers.
    """

    def __init__(self, monkeypatch, seed=None, ignored_wait=()):
        self._chance, self.ignored_wait = random.Random(seed or 0), set(ignored_wait)
        self._eagernesses = [0] if seed is None else [0, 0, 0.2, 0.6, 1]
        self._lock, self.streams, self.launches = threading.RLock(), [], []
        self.model_stream = self.Stream()
        self.Event = functools.partial(Event, self)
        monkeypatch.setattr(streams, "_stream_module", lambda _: self)

    def Stream(self, device=None, priority=0):
        self.streams.append(Stream(self._chance.choice(self._eagernesses)))
        return self.streams[-1]

    def current_stream(self, device):
        return self.model_stream

    def set_device(self, device):
        pass

    def stream(self, stream):
        return _Deferring(self, stream)

    def synchronize(self):
        with self.turn():
            for stream in self.streams:
                self.reach(Mark(stream, stream.num_done + len(stream.queue)))

    @contextlib.contextmanager
    def turn(self):
        """A call from the host, after which the streams go on as far as they please."""
        with self._lock:
            yield
            self._drift()

    def obeys_wait(self):
        if not self.ignored_wait:
            return True
        return not self.ignored_wait <= {frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None)}

    def reach(self, mark):
        while mark.stream.num_done < mark.count:
            if isinstance(first := mark.stream.queue[0], Mark) and not _is_reached(first):
                self.reach(first)
            else:
                _run_next(mark.stream)
                self._drift()

    def _drift(self):
        for stream in self._chance.sample(self.streams, len(self.streams)):
            while stream.queue and self._chance.random() < stream.eagerness:
                if isinstance(first := stream.queue[0], Mark) and not _is_reached(first):
                    break
                _run_next(stream)


def _is_reached(mark):
    return mark.stream.num_done >= mark.count


def _run_next(stream):
    work = stream.queue.popleft()
    stream.num_done += 1
    if isinstance(work, Launch):
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            work.run()


class _Deferring(TorchFunctionMode):
    """Queues what writes to a tensor. Anything else must be a view: a device may have no memory left to allocate."""

    def __init__(self, device, stream):
        super().__init__()
        self._device, self._stream = device, stream

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        if "out" in options or (name.endswith("_") and not name.endswith("__")):
            assert name != "copy_" or options.get("non_blocking"), "this copy would wait for its stream"
            launch = Launch(self._stream, name, functools.partial(function, *arguments, **options))
            with self._device.turn():
                self._stream.queue.append(launch)
                self._device.launches.append(launch)
            return options.get("out", arguments[0])
        assert name != "__setitem__", "this is not deferred"
        result = function(*arguments, **options)
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor):
                assert _storage_of(tensor) == _storage_of(arguments[0]), f"{name} allocates"
        return result


def _storage_of(tensor):
    return tensor.untyped_storage().data_ptr()
