"""The `seamops` command."""

import argparse
import json
import sys
from collections.abc import Sequence

import seamops
from seamops._kit.accuracy import Mismatch
from seamops._kit.bench import command as bench


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="seamops", description=seamops.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="show the build, the back ends and the devices")
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_info)
    timed = commands.add_parser("bench", help="time the operators beside PyTorch and other peers")
    bench.add_options(timed)
    timed.set_defaults(run=bench.main)

    options = parser.parse_args(argv)
    try:
        options.run(options)
    except (Mismatch, OSError, RuntimeError, ValueError) as error:
        print(f"seamops {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _info(options: argparse.Namespace) -> None:
    info = seamops.info()
    if options.json:
        print(json.dumps(info, indent=2))
        return
    cpu, gpu = info["cpu"], info["gpu"]
    print(f"seamops {info['version']}, built with {info['compiler']}, on PyTorch {info['torch']}")
    print(f"CPU: {cpu['isa']} (of {', '.join(cpu['available'])}), {cpu['threads']} threads")
    if gpu is None:
        print("GPU: this build has no GPU back end")
        return
    print(f"GPU: {info['backends'][-1].upper()} {gpu['toolkit']}, built for {gpu['architectures']}")
    for index, name in enumerate(gpu["devices"]):
        print(f"  {index}: {name}")
    if gpu["problem"]:
        print(f"  no devices: {gpu['problem']}")
