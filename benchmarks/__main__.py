"""Run the named benchmarks, or all of them, and print the table of everything measured so far."""

import argparse
import pkgutil
import sys
import time
import traceback

TABLE = {
    "stall": "core:stall",
    "first": "training:first",
    "overlap": "training:overlap",
    "save": "core:save",
    "load": "core:load",
    "reshard": "core:reshard",
    "many": "core:many_tensors",
    "layers": "core:small_layers",
    "cost": "training:cost",
}
OTHERS = ["gil", "replay", "growth", "memory", "loop", "batches", "object_store", "scale", "frameworks"]
OTHERS += ["fsdp1", "snapshots", "restart", "nodes", "command", "status", "features"]
BENCHMARKS = TABLE | {name: f"{name}:main" for name in OTHERS} | {"spares": "nodes:spares"}
ACTIONS = {"table": "report:main", "publish": "report:publish"}


def main():
    choices = ", ".join(["core", *BENCHMARKS, *ACTIONS])
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{choices}; core is {', '.join(TABLE)}")
    asked = parser.parse_args().names or BENCHMARKS
    names = [name for each in asked for name in (TABLE if each == "core" else [each])]
    if unknown := set(names) - {*BENCHMARKS, *ACTIONS}:
        parser.error(f"there is no benchmark {unknown.pop()}; choose from {choices}")
    if set(names) & set(TABLE) and not set(names) & set(ACTIONS):
        names.append("table")
    failed = []
    for name in names:
        start = time.monotonic()
        try:
            pkgutil.resolve_name(f"benchmarks.{(BENCHMARKS | ACTIONS)[name]}")()
        except Exception:
            traceback.print_exc()
            failed.append(name)
        if name in BENCHMARKS:
            print(f"({name} took {time.monotonic() - start:.0f} s)", flush=True)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
