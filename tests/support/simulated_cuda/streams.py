"""Streams and events. Work is done as it is queued, so they only say what is captured, and who waits."""

import threading
import time
from contextlib import contextmanager
from itertools import count

import torch

from simulated_cuda.device import gpu

CUDA = torch.device("cuda", 0)
_handles = count()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self.graph, self._timed, self._time = None, enable_timing, None

    def record(self, stream=None):
        self.graph, self._time = (stream or current_stream()).graph, time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return True

    def synchronize(self):
        gpu.synchronise("event")

    def elapsed_time(self, end_event):
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        return 1000 * (end_event._time - self._time)


class Stream:
    device, device_index = CUDA, 0

    def __init__(self, device=None, priority=0):
        self.cuda_stream = next(_handles)
        self.graph = None  # the one that captures this stream's work

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def __enter__(self):
        _thread.outer.append(_thread.stream)
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(_thread.outer.pop())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if event.graph in gpu.captures:  # waiting for captured work joins the capture
            event.graph.take(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return True

    def synchronize(self):
        gpu.synchronise("stream")


DEFAULT_STREAM = Stream()


class _Thread(threading.local):
    def __init__(self):
        self.stream, self.outer = DEFAULT_STREAM, []


_thread = _Thread()


def current_stream(device=None):
    return _thread.stream


def set_stream(stream):
    _thread.stream = stream


@contextmanager
def stream(stream):
    with stream or current_stream():
        yield
