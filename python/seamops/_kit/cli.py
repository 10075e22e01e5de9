"""The `seamops` command."""

import argparse
import json
import sys
import warnings
from collections.abc import Callable, Sequence

import seamops
from seamops._kit import checking
from seamops._kit.accuracy import Mismatch
from seamops._kit.bench import command as bench
from seamops._kit.cases import files
from seamops._kit.cases.names import printable
from seamops._kit.reports import output, results, terminal
from seamops._kit.run import worker
from seamops._kit.run.session import Settings

_SOURCES = (
    "a spec, a file of cases, a trace, or an operator or family for its own specs (default: all)"
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="seamops", description=seamops.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], int | None], text: str
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(run=run)
        return added

    info = command("info", _info, "show the build, the back ends and the devices")
    info.add_argument("--json", action="store_true", help="print JSON")

    cases = command("cases", _cases, "expand specs into seeded cases, a line of JSON each")
    cases.add_argument("sources", nargs="*", metavar="SOURCE", help=_SOURCES)
    cases.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    cases.add_argument("--plugin", metavar="FILE.py", help="for the operators that it adds")

    check = command("check", checking.main, "run cases against the float64 reference")
    check.add_argument("sources", nargs="*", metavar="SOURCE", help=_SOURCES)
    checking.add_options(check)
    check.add_argument(
        "--repeats",
        metavar="N",
        type=int,
        default=Settings.repeats,
        help="runs of each case, which must agree (default: %(default)s)",
    )

    bench.add_options(
        command("bench", bench.main, "time the operators, beside PyTorch and other peers")
    )

    report = command("report", _report, "show saved results again, or in another form")
    report.add_argument("results", metavar="RESULTS.json")
    output.add_options(report, with_json=False)

    worker.add_options(
        command("worker", worker.main, "serve another seamops, which starts this itself")
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(argv)

    def say(text: object) -> None:
        print(printable(f"seamops {options.command}: {text}"), file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"warning: {message}")  # type: ignore[assignment]
            return options.run(options) or 0
    except (Mismatch, OSError, RuntimeError, ValueError) as error:
        say(error)
        return 1
    except KeyboardInterrupt:
        return 130


def _cases(options: argparse.Namespace) -> None:
    cases = checking.cases(*options.sources, plugin=options.plugin)
    if options.output is None:
        sys.stdout.write(files.as_text(cases))
    else:
        files.write_cases(cases, options.output)
        print(f"{len(cases)} cases are in {options.output}")


def _report(options: argparse.Namespace) -> None:
    saved, out = results.read_results(options.results), terminal.console()
    output.write_results(saved, report=options.report, junit=options.junit)
    for result in saved.results:
        if result.failed:
            terminal.show_failure(out, result)
    terminal.show(out, saved, each_case=False)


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
