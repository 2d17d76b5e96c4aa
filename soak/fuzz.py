"""One target of tests/proof/fuzzing.py under atheris: `python -m soak.fuzz TARGET FOLDER [libFuzzer's flags]`.

To replay an input that failed, give its file as a flag.
"""

import importlib
import logging
import sys
from pathlib import Path

import atheris
import torch

MODULES = ("data", "api", "loading.lookup", "loading.slabs", "convert.arranging", "convert.detection", "tools")
with atheris.instrument_imports(include=["waypost"]):
    for module in MODULES:
        importlib.import_module(f"waypost.{module}")
    from proof.fuzzing import TARGETS, mutate

# Importing torch takes about 0.4 GiB of this. libFuzzer does not see Python's allocations one by one.
MEMORY_MIB = 1536
SECONDS_FOR_ONE_INPUT = 10
MAX_INPUT_BYTES = 32 << 10


def main() -> None:
    name, folder, *flags = sys.argv[1:]
    logging.disable()
    torch.set_num_threads(1)
    target = TARGETS[name](Path(folder))
    corpus = Path(folder, "corpus")
    corpus.mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)

    def mutator(data: bytes, max_bytes: int, seed: int) -> bytes:
        if seed % 2:  # The corpus fills with inputs that are refused early, and their children are too.
            data = target.seeds[seed // 2 % len(target.seeds)]
        return mutate(data, seed, lambda data, _: atheris.Mutate(data, max_bytes))[:max_bytes]

    caps = [f"-rss_limit_mb={MEMORY_MIB}", f"-timeout={SECONDS_FOR_ONE_INPUT}", f"-max_len={MAX_INPUT_BYTES}"]
    inputs = [] if any(not flag.startswith("-") for flag in flags) else [str(corpus)]

    # Counted in a file, because libFuzzer ends the process without returning.
    accepted = Path(folder, "accepted").open("wb", buffering=0)  # noqa: SIM115

    def run(data: bytes) -> None:
        if target.run(data):
            accepted.write(b".")

    atheris.Setup([sys.argv[0], *caps, "-len_control=0", *flags, *inputs], run, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
