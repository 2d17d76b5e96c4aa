"""Words that a cause may repeat from an exception's message, because they are known beforehand."""

from __future__ import annotations

import functools
import itertools
import re
from pathlib import Path

WORDS = frozenset(
    """
    a aborted aborting access address after all allocate allocated allocator already also an and any are argument
    arguments array as assert assertion assign asynchronously at attribute authentication autograd available backend
    backward bad barrier batch batches be because been before being between bool boolean bound bounds broken buffer
    buffers bus busy but by byte bytes cache call callable called calling can can't cannot capacity capture certificate
    channels char check checkpoint child chunk class client closed closing codec collective collectives column
    communicator compatible compile complete computation concatenate connect connection context contiguous convert
    corrupt corrupted could cpu current data dataloader dataset deadline decode default defined denied depth detected
    device device-side devices dict did died different dim dimension dimensions directory disk divide divisible
    division do does doesn't domain double driver dtype dtypes during each element elements empty encode encountered end
    enforce enough equal error errors exceeded exceeds except exception execution exhausted exist exists exit exited
    expected expecting expired fail failed failure fault file files finished first float floating for forbidden fork
    format forward found free freed from function gateway given gone got gpu gpus grad grad_fn grad_norm gradient
    gradients graph group handshake has have host identify illegal image import in include incompatible index indices
    inf infinity init initialization initialize initialized inplace input inputs instruction insufficient int integer
    integers internal into invalid io is isn't it item iterable iteration iterator its json kernel key keys keyword
    killed large launch layer least left len length limit list literal load loading local long loss lost many mat1 mat2
    match math matrix maximum memory message method mismatch misaligned missing model modified module modulo more
    multiplied must name named nan needed negative network no non-finite non-singleton non-zero none nonetype not number
    numeric object of on one only open operand operation operations optimizer or out output overflow parameter
    parameters peer permission permitted pickle pid pipe point position positional prior process progress quota raised
    ran range rank ranks rate reached read read-only reading received recursion recv reduction refused remote
    rendezvous request requests require required requires reserved reset resolution resolve resource response retries
    retry returned route running same scalar second segmentation send sequence server service set shape shapes shared
    should signal size sizes slices small socket space stack stale start state status step storage store str stream
    string subscriptable such support supported system takes target temporarily temporary tensor tensors terminated than
    that the there this thread threads through time timed timeout timing to too total tried triggered truncated trying
    tuple two type types unable unauthorized unavailable uncorrectable unexpected unexpectedly unhandled unhashable
    unknown unpack unreachable unspecified unsupported url usage use used valid value values variable variables verify
    version wait waiting was watchdog weight were when which while with without work worker workers write writing zero
    caught bf16 bfloat16 float16 float32 float64 fp8 fp16 fp32 half int8 int32 int64 uint8 utf-8 s3 ddp fsdp type(s
    c10d cublas cuda cudnn dns ecc eof gloo hip http mps nccl nvlink pytorch rocm ssl tcp tcpstore triton xid xpu
    defaultcpuallocator worknccl processgroupnccl
    """.split()  # noqa: SIM905
)
"""Of the messages of Python, torch, drivers and networks, which native code raises. In lower case."""

_NUMBER = r"\d{1,16}(?:\.\d{1,4})?"
FIGURES = re.compile(
    rf"""(?<![^\s(\[])(?:
        {_NUMBER}\ ?(?:[KMGT]i?B|kB|bytes|ms|milliseconds|seconds|s|minutes)
        | (?i:ranks?|step|gpu|dim|dimension|index|size|pid|line)\ -?\d{{1,9}}
        | (?i:status|code|http|error|errno|signal):?\ -?\d{{1,3}}
        | [45]\d\d\ (?:Client|Server)\ Error
        | tensor\ [ab]\ \(\d{{1,9}}\) | \d{{1,6}}x\d{{1,6}} | cuda:\d{{1,2}}
        | (?:WorkNCCL\()?SeqNum=\d+ | Timeout\(ms\)=\d+
        | OpType=_?(?:ALL|REDUCE|BROADCAST|GATHER|SCATTER|SEND|RECV|BARRIER|COALESCED|TO|BASE|_)+
        | CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_(?:ALLOC|EXECUTION|FAILED|INTERNAL|ERROR|NOT|INITIALIZED|SUPPORTED|_)+
        | nccl(?:UnhandledCuda|System|Internal|Remote)Error
    )(?=[)\].,:;]*(?:\s|$))""",
    re.VERBOSE,
)
"""Numbers whose unit or label says what they are, and the codes of GPU libraries. A bare number could be a PIN."""


def exception_names() -> set[str]:
    """Of all the classes of exception that this process has."""
    names, kinds = set(), [BaseException]
    while kinds:
        names.add((kind := kinds.pop()).__name__)
        kinds += type.__subclasses__(kind)
    return names


@functools.cache
def own_pairs() -> frozenset[tuple[str, str]]:
    """The words that stand side by side in Waypost's source, whose messages are put together in many places."""
    source = " ".join(path.read_text("utf-8") for path in Path(__file__).parents[1].rglob("*.py"))
    return frozenset(itertools.pairwise(re.findall(r"[a-z]+(?:['_-][a-z]+)*", source.lower())))
