"""`python -m benchmarks [NAME ...]` runs each named module's `main()`, or all of them."""

import argparse
import importlib

NAMES = ["core", "memory", "loop", "object_store", "frameworks", "restart", "command"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}; choose from {', '.join(NAMES)}")
    for name in names:
        importlib.import_module(f"benchmarks.{name}").main()
