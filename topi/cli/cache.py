"""Say where compiled kernels are kept and how large they are, or remove them."""

import argparse

from rich.console import Console
from rich.filesize import decimal

from targets import cache


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["clear"], help="remove every kernel")


def run(options: argparse.Namespace, console: Console) -> int:
    usage = cache.usage()
    held = f"{usage.entries} {'kernel' if usage.entries == 1 else 'kernels'}, {decimal(usage.bytes)}"
    if options.action == "clear":
        cache.clear()
        console.out(f"Removed {held} from {cache.location()}")
    else:
        console.out(f"{cache.location()}\n{held}, of at most {cache.DISK_BYTES >> 20} MB")
    return 0
