"""The command line. Each command is a module with `add_arguments` and `run`, which returns the exit status."""

import argparse
import sys
from collections.abc import Callable, Sequence

from cute_fp8.cli import bench, demo, info, precompile


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cute-fp8", description="FP8 matrix multiplication in the CuTe DSL.")
    commands = parser.add_subparsers(required=True, title="commands")
    for name, module in {"demo": demo, "info": info, "bench": bench, "precompile": precompile}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(argv)
    return exit_status(options.run, options)


def exit_status(run: Callable[[argparse.Namespace], int], options: argparse.Namespace) -> int:
    """Runs a command, and prints its error without a traceback."""
    try:
        return run(options)
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        print(f"cute-fp8: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
