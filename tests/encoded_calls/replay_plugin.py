"""A plugin for the kit, whose kernels run in the program that REPLAY_COMMAND starts."""

import functools
import os
import shlex
import struct
import subprocess

import numpy as np

from encoding import OPERATORS, EncodedCall
from seamops import kit


@functools.cache
def replayer():
    command = shlex.split(os.environ["REPLAY_COMMAND"])
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def receive():
    if not (header := replayer().stdout.read(8)):
        status = replayer().wait()
        replayer.cache_clear()
        raise RuntimeError(f"the replaying program ended with status {status}")
    return replayer().stdout.read(*struct.unpack("<Q", header))


def replay(operator, /, **args):
    call = EncodedCall(operator, args)
    data = call.to_bytes()
    replayer().stdin.write(struct.pack("<Q", len(data)) + data)
    replayer().stdin.flush()
    error = receive()
    for block in call.blocks:
        block.numpy()[:] = np.frombuffer(receive(), np.uint8)
    if error:
        raise RuntimeError(error.decode())


for name in OPERATORS:
    kit.kernel(name)(functools.partial(replay, name))
