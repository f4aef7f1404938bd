"""Runs functions in other processes, so that a crash or a hang costs only the call that caused it."""

import multiprocessing
import traceback

import torch

_START_SECONDS = 120


class Lost(Exception):
    """The process hung, died or has no usable GPU left."""


class Worker:
    def __init__(self):
        self._process = None

    @property
    def running(self):
        return self._process is not None

    def call(self, seconds, function, *args):
        """`function(*args)`, which must not raise."""
        if not self.running:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
            self._receive(_START_SECONDS)
        self._pipe.send((function, args))
        result, alive = self._receive(seconds)
        if not alive:
            self.close()
            raise Lost(result)
        return result

    def close(self):
        if self.running:
            self._process.kill()
            self._process.join(5)
            self._process = None

    def _receive(self, seconds):
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            reason = f"hung: no result in {seconds} s"
        except (EOFError, OSError):
            self._process.join(5)
            reason = f"crashed with status {self._process.exitcode}"
        self.close()
        raise Lost(reason)


def _serve(pipe):
    torch.set_num_threads(1)
    pipe.send(None)
    while True:
        function, args = pipe.recv()
        result = function(*args)
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:  # after a faulty access, every later call would fail too
            pipe.send((result or traceback.format_exc(limit=0), False))
        else:
            pipe.send((result, True))
