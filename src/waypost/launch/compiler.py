"""The compiler's warm-up: what torch.compile works out once in each process, whatever it is asked to compile.

No function is compiled for it. That would start the accelerator, and fill caches by settings that a script may change.
"""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress

import msgspec

_PROBE, _SOURCES = "torch._inductor.cpu_vec_isa", "torch._dynamo.funcname_cache"


class WarmUp(msgspec.Struct):
    sources: list[str]
    """The files that the compiler has read to name their functions."""
    probe_settings: str | None
    """Those under which it has tried the processor's vector instructions, if it has."""


def has_compiled() -> bool:
    return "torch._inductor.compile_fx" in sys.modules and graphs_compiled() > 0


def graphs_compiled() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def warm_up_so_far() -> WarmUp | None:
    """torch has no public way to ask for any of this, and a part that has moved is left out."""
    if not has_compiled():
        return None
    done = WarmUp(list(getattr(sys.modules.get(_SOURCES), "cache", ())), None)
    with suppress(AttributeError, KeyError):
        if sys.modules[_PROBE].valid_vec_isa_list.cache_info().currsize:
            done.probe_settings = _probe_settings()
    return done


def warm_up(wanted: WarmUp) -> None:
    with suppress(AttributeError, ImportError):
        importlib.import_module("torch._inductor.codecache").torch_key()
    with suppress(AttributeError, ImportError):
        for path in wanted.sources:
            importlib.import_module(_SOURCES).get_funcname(path, 0)
    with suppress(AttributeError, ImportError):
        if wanted.probe_settings == _probe_settings():
            importlib.import_module(_PROBE).valid_vec_isa_list()


def _probe_settings() -> str:
    settings = importlib.import_module("torch._inductor.config").cpp
    return repr((settings.cxx, settings.vec_isa_ok))
