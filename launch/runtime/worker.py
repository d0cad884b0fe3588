"""Runs functions in another process, so that a crash or a hang there costs only that call.

A `multiprocessing.Process` would import the caller's main module again, and with it torch and the model.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any


class WorkerError(RuntimeError):
    """A call raised, crashed or ran out of time."""

    def __init__(self, cause: str, details: str = "") -> None:
        super().__init__(f"{cause}\n{details}".strip())
        self.cause = cause


class Worker:
    """A process that starts at its first call, and again after any failure, which may have spoilt it."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._process: Any = None
        self._resources = ExitStack()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: str, *arguments: object, timeout: float) -> Any:
        """Returns `function(*arguments)`, where `function` is "module:name"."""
        try:
            return self._call(function, arguments, timeout)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process = None
        self._resources.close()

    def _call(self, function: str, arguments: tuple[object, ...], timeout: float) -> Any:
        try:
            if self._process is None:
                self._start()
            self._connection.send((function, arguments))
            if not self._connection.poll(timeout):
                raise WorkerError(f"no answer in {timeout:.0f} s")
            succeeded, result = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self._log.seek(0)
            printed = self._log.read()[-2000:].decode(errors="replace")
            raise WorkerError(f"the worker process ended with status {status}", printed) from None
        if not succeeded:
            raise WorkerError(*result)
        return result

    def _start(self) -> None:
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        ours, theirs = Pipe()
        self._connection = self._resources.enter_context(ours)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name("serve.py")), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | self._environment,
                pass_fds=[theirs.fileno()],
            )
        self._process = self._resources.enter_context(process)
        # An import hook, as in an editable install, may be all that found these packages.
        self._connection.send([*sys.path, str(Path(__file__).parents[2])])
