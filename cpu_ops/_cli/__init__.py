"""The `cpu-ops` command."""

import argparse
import sys

from cpu_ops._cli import bench, check, info, layouts, quantize


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cpu-ops", description="Attention and linear kernels for CPUs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {
        "info": info,
        "check": check,
        "bench": bench,
        "quantize": quantize,
        "layouts": layouts,
    }.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print JSON in place of tables")
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError) as error:
        print(f"cpu-ops: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
