"""A node is a worker process on a local device or over ssh. This starts one, and talks to it."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import urllib.parse
from types import TracebackType

import torch

from seamops._kit.reports.results import Outcome, outcome_from_json
from seamops._kit.run.wire import Message, Wire

_STARTUP_SECONDS = 300


class WorkerLost(RuntimeError):  # noqa: N818
    pass


class Node:
    """`place` is a local device, or `ssh://[user@]host[:port][/device]`."""

    def __init__(
        self,
        place: str | None,
        plugin: str | os.PathLike[str] | None = None,
        worker_command: str = "seamops worker",
    ) -> None:
        self.place = place or "this machine"
        self.greeting: Message = {}
        self._is_remote = "://" in self.place
        options = [f"--plugin={os.fspath(plugin)}"] if plugin else []
        if self._is_remote:
            command = _ssh_command(self.place, worker_command, options)
        else:
            command = [
                sys.executable,
                "-m",
                "seamops",
                "worker",
                *options,
                *([f"--device={place}"] if place else []),
            ]
        # A local worker has this process's packages and threads, whatever the folder is by now.
        inherited = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
        }
        environment = None if self._is_remote else os.environ | inherited
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=theirs.fileno(), env=environment
            )
        self._wire = Wire(self._socket.fileno(), self._socket.fileno())

    def __enter__(self) -> "Node":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        _error: BaseException | None,
        _traceback: TracebackType | None,
    ) -> None:
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10 if kind is None else 0)
        self._process.kill()
        self._process.wait()

    def await_start(self) -> None:
        try:
            self.greeting = {"place": self.place} | self._wire.receive(_STARTUP_SECONDS)[0]
        except (EOFError, OSError) as error:
            hint = (
                "; check that `ssh HOST seamops info` works, or give --worker-command"
                if self._is_remote
                else ""
            )
            raise WorkerLost(
                f"no worker started on {self.place}: {self._cause(error)}{hint}"
            ) from None
        if "problem" in self.greeting:
            raise ValueError(f"on {self.place}: {self.greeting['problem']}")

    def ask(self, request: Message, attached: bytes = b"") -> tuple[Outcome, bytes]:
        try:
            self._wire.send(request, attached)
            # The worker reports a hang itself, and may first have to start a new fork.
            reply, attached = self._wire.receive(request["timeout"] + _STARTUP_SECONDS)
            return outcome_from_json(reply), attached
        except (EOFError, OSError, ValueError) as error:
            raise WorkerLost(f"lost the worker on {self.place}: {self._cause(error)}") from None

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return "it does not answer"
        with contextlib.suppress(subprocess.TimeoutExpired):
            return (
                f"{'ssh' if self._is_remote else 'it'} exited with status {self._process.wait(1)}"
            )
        return str(error)


def _ssh_command(place: str, worker_command: str, options: list[str]) -> list[str]:
    url = urllib.parse.urlsplit(place)
    if url.scheme != "ssh" or not url.hostname or url.netloc.startswith("-") or url.password:
        raise ValueError(
            f"{place!r} is no node, expected a device or ssh://[user@]host[:port][/device]"
        )
    if device := url.path.strip("/"):
        options = [*options, f"--device={device}"]
    ssh = shlex.split(os.environ.get("SEAMOPS_SSH", "ssh"))
    # With no keep-alive, a machine that has vanished looks like a slow one.
    return [
        *ssh,
        "-T",
        "-o",
        "ServerAliveInterval=15",
        "--",
        f"ssh://{url.netloc}",
        " ".join([worker_command, *map(shlex.quote, options)]),
    ]
