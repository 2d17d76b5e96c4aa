"""Jobs of two real ranks, whose bucket is behind a faulty proxy."""

import io
import logging
import re
import threading

import proxy as faults
import pytest
import torch
from kit import caught
from proxy import Proxy
from ranks import run_ranks
from servers import ACCESS_KEY, SECRET_KEY
from storage.faulty import MIB, get, half, keys_under, run_python, whole_story

import waypost
from waypost.parallel import each
from waypost.storage.locations import open_store

IN_PARTS = 9 * MIB // 4
IMPATIENT = {"retry_for": "50ms"}
RECORD = "^PUT .*checkpoint.json"


def save_steps(rank, url, options, steps, count=4):
    with waypost.Checkpointer(url, state := half(rank, 0, count), storage_options=options) as checkpointer:
        checkpointer.resume()
        for step in steps:
            state.update(half(rank, step, count))
            checkpointer.save(step).wait()


def resume(rank, url, options, count=4):
    with waypost.Checkpointer(url, state := half(rank, 0, count), storage_options=options) as checkpointer:
        step = checkpointer.resume()
    assert torch.equal(state["weights"].tensor, half(rank, step, count)["weights"].tensor)
    return step


def stored_steps(faulty):
    found = waypost.checkpoints(faulty.url, storage_options=faulty.server.options())
    for checkpoint in found:
        checkpoint.verify()
    return [checkpoint.step for checkpoint in found]


def assert_storage_error(outcomes, *patterns):
    assert len(outcomes) == 2
    for kind, text in outcomes:
        assert kind == "StorageError", text
        for pattern in patterns:
            assert re.search(pattern, text), text


def once_for_each_request(fault):
    """Each distinct request meets `fault` the first time that it is made."""
    met, lock = set(), threading.Lock()

    def inject(request, forward):
        with lock:
            is_new = (which := (request.line, request.headers.get("range"))) not in met
            met.add(which)
        return fault(request, forward) if is_new else forward(request)

    return inject, met


def save_and_resume(rank, url, options):
    save_steps(rank, url, options, [1], IN_PARTS)
    return resume(rank, url, options, IN_PARTS)


@pytest.mark.parametrize("faulty", ["minio"], indirect=True)
def test_a_job_outlasts_a_passing_fault_at_every_one_of_its_requests(faulty):
    kinds = [faults.slow_down, faults.internal_error, faults.cut, faults.lose_reply]
    turns, bodies = [], []

    def in_turn(request, forward):
        turns.append(kind := kinds[len(turns) % len(kinds)])
        return kind(request, forward)

    fault, met = once_for_each_request(in_turn)
    faulty.proxy.inject(fault, times=None)
    for skip, kind in enumerate([faults.short_body, faults.cut_body, faults.stall_body]):
        bodies.append(faulty.proxy.inject(kind, "^GET .*safetensors", skip=4 + 2 * skip))

    assert run_ranks(2, save_and_resume, faulty.url, faulty.options(stall_timeout="2s")) == [1, 1]
    assert stored_steps(faulty) == [1]
    assert set(turns) == set(kinds) and all(rule.fired for rule in bodies)
    for request in (RECORD, "^PUT .*intent", "partNumber=2", "^POST .*uploadId", "list-type", "^GET .*safetensors"):
        assert any(re.search(request, line) for line, _ in met), request


OUTAGES = {
    "listing": (faults.slow_down, "list-type", "prefix_strategy="),
    "record": (faults.internal_error, "^GET .*step_00000002.*checkpoint.json", "retry_for"),
    "one rank's shard": (faults.cut, "^GET .*step_00000002.*shard_001", "Check the network"),
    "short bodies": (faults.short_body, "^GET .*step_00000002.*shard_000", "Check the network"),
    "expired keys": (faults.refuse(400, "ExpiredToken"), "^GET .*step_00000002.*shard_001", "Renew them"),
}


def test_a_lasting_fault_at_a_resume_is_neither_damage_nor_an_empty_run(faulty, moto):
    def job(rank, url, direct, through):
        save_steps(rank, url, direct, [1, 2])
        return {name: caught(resume, rank, url, options) for name, options in through.items()}

    # A proxy for each outage, so that one job can meet them all.
    proxies = {name: Proxy(moto.endpoint) for name in OUTAGES}
    try:
        rules = [proxies[name].inject(fault, pattern, times=None) for name, (fault, pattern, _) in OUTAGES.items()]
        through = {name: moto.options(proxy.url) | IMPATIENT for name, proxy in proxies.items()}
        outcomes = run_ranks(2, job, faulty.url, moto.options(), through)
    finally:
        for proxy in proxies.values():
            proxy.close()

    assert all(rule.fired for rule in rules)
    for name, (_, _, remedy) in OUTAGES.items():
        assert_storage_error([of_rank[name] for of_rank in outcomes], faulty.url, remedy)
        assert proxies[name].lines("step_00000001|^(PUT|POST|DELETE)") == [], name
    assert stored_steps(faulty) == [1, 2]


@pytest.mark.parametrize(
    "pattern", ["^PUT .*intent.json", "^PUT .*shard_001", RECORD], ids=["intent", "shard", "record"]
)
def test_a_lasting_fault_at_a_save_reaches_every_rank_and_the_next_save_works(faulty, pattern):
    def job(rank, url, options):
        with waypost.Checkpointer(url, half(rank, 0), storage_options=options) as checkpointer:
            checkpointer.save(1).wait()
            failure = caught(checkpointer.save(2).wait)
            checkpointer.save(3)
        return failure

    rule = faulty.proxy.inject(faults.slow_down, pattern.replace(".*", ".*step_00000002.*"), times=None)
    outcomes = run_ranks(2, job, faulty.url, faulty.options(**IMPATIENT))

    assert rule.fired > 1
    assert_storage_error(outcomes, f"{faulty.url}/step_00000002", "throttling", "retry_for", "Step 1 is intact")
    assert stored_steps(faulty) == [1, 3]
    assert [key for key in keys_under(faulty.direct) if "step_00000002" in key] == []


def try_to_save(rank, url, options):
    return caught(save_steps, rank, url, options, [1])


@pytest.mark.parametrize(("fault", "steps"), [(faults.lose_reply, [1]), (faults.cut, [])], ids=["landed", "lost"])
def test_a_commit_that_is_never_answered_reports_what_the_store_holds(faulty, fault, steps):
    rule = faulty.proxy.inject(fault, RECORD, times=None)
    outcomes = run_ranks(2, try_to_save, faulty.url, faulty.options(**IMPATIENT))

    assert rule.fired > 1
    assert stored_steps(faulty) == steps
    if steps:
        assert [kind for kind, _ in outcomes] == [None, None], outcomes
    else:
        assert_storage_error(outcomes, "Step 1 was not saved", "checkpoint.json")


@pytest.mark.parametrize("then", ["", "list-type"], ids=["everything", "listings"])
def test_an_outage_that_begins_as_a_commit_lands_leaves_its_checkpoint_whole(faulty, then):
    def land_and_fail(request, forward):
        reply = forward(request)
        faulty.proxy.inject(faults.cut, then, times=None)
        return reply if then else None

    rule = faulty.proxy.inject(land_and_fail, RECORD)
    outcomes = run_ranks(2, try_to_save, faulty.url, faulty.options(**IMPATIENT))

    assert rule.fired and stored_steps(faulty) == [1]
    for _, text in outcomes:
        assert "was not saved" not in text


@pytest.mark.parametrize("lack", [faults.ignore_create_only, faults.reject_create_only])
def test_a_store_without_create_only_writes_still_has_one_writer(faulty, lack):
    def job(rank, url, options):
        late = waypost.Checkpointer(url, half(rank, 0), storage_options=options)
        late.resume()
        save_steps(rank, url, options, [1])
        return caught(late.save(2).wait)[0], resume(rank, url, options)

    faulty.proxy.inject(lack, "^PUT", times=None)
    outcomes = run_ranks(2, job, faulty.url, faulty.options())

    assert [step for _, step in outcomes] == [1, 1] and stored_steps(faulty) == [1]
    assert {kind for kind, _ in outcomes} in ({"SupersededError"}, {"AlreadyExistsError"})
    [commit] = [request for request in faulty.proxy.seen if re.search(RECORD, request.line)]
    assert "if-none-match" not in commit.headers


def hold_parts(proxy):
    """Keep the parts of uploads back until both ranks have written a file called `go`."""
    holding, released = threading.Event(), threading.Barrier(2)
    go = threading.Event()

    def hold(request, forward):
        holding.set()
        assert go.wait(60)
        return forward(request)

    def when_holding(request, forward):
        assert holding.wait(60)
        return forward(request)

    def release(request, forward):
        released.wait(60)
        go.set()
        return forward(request)

    proxy.inject(when_holding, "^PUT .*/ready$", times=None)
    proxy.inject(release, "^PUT .*/go$", times=None)
    return proxy.inject(hold, "partNumber", times=None)


def signal(url, options, name):
    open_store(url, options).write(name, [], 0)


def test_a_loader_that_forks_during_an_upload_neither_hangs_nor_disturbs_it(faulty):
    def job(rank, url, options):
        def collate(_):
            return caught(waypost.checkpoints, url, storage_options=options)

        with waypost.Checkpointer(url, half(rank, 1, IN_PARTS), storage_options=options) as checkpointer:
            pending = checkpointer.save(1)
            signal(url, options, "ready")
            loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork")
            [in_worker] = list(loader)
            assert not pending.done()
            signal(url, options, "go")
        return in_worker, resume(rank, url, options, IN_PARTS)

    held = hold_parts(faulty.proxy)
    outcomes = run_ranks(2, job, faulty.url, faulty.options())

    assert held.fired == 4 and [step for _, step in outcomes] == [1, 1]
    assert_storage_error([in_worker for in_worker, _ in outcomes], "was forked", "spawn")


EXITS_AT_ONCE = """
import os, threading, torch, torch.distributed as dist, waypost

rank, rendezvous, url, options, count = int(os.environ["RANK"]), *{!r}
dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
piece = waypost.Piece(torch.full((count,), 10.0 + rank), offset=(count * rank,), global_shape=(2 * count,))
waypost.Checkpointer(url, dict(weights=piece), storage_options=options).save(1)

def once_the_script_has_ended():
    threading.main_thread().join()
    waypost.storage.open(url + "/go", "wb", storage_options=options).close()

threading.Thread(target=once_the_script_has_ended).start()
"""


def test_a_script_that_ends_right_after_an_asynchronous_save_leaves_its_checkpoint(faulty, tmp_path):
    script = EXITS_AT_ONCE.format(((tmp_path / "rendezvous").as_uri(), faulty.url, faulty.options(), IN_PARTS))
    held = hold_parts(faulty.proxy)

    each(lambda rank: run_python(script, RANK=rank, GLOO_SOCKET_IFNAME="lo"), ["0", "1"], threads=2)

    assert held.fired == 4 and stored_steps(faulty) == [1]


def test_a_wrong_setting_is_explained_on_every_rank_at_the_resume_or_else_the_first_save(minio_in_europe):
    def job(rank, mistakes):
        def first_save(url, options):
            with waypost.Checkpointer(url, half(rank, 0), storage_options=options[rank]) as checkpointer:
                checkpointer.save(1)

        return {
            cause: [caught(resume, rank, url, options[rank]), caught(first_save, url, options)]
            for cause, (url, options) in mistakes.items()
        }

    good, new_url = minio_in_europe.options(), minio_in_europe.new_url
    wrong_secret = good | {"secret_access_key": "another-secret"}
    mistakes = {
        "bucket 'absent' does not exist.*Create it": ("s3://absent/run", [good] * 2),
        "secret key is wrong.*Check AWS_ACCESS_KEY_ID": (new_url(), [wrong_secret] * 2),
        "in the region eu-west-1, not us-east-2. Set": (new_url(), [good | {"region": "us-east-2"}] * 2),
        "secret key is wrong": (new_url(), [good, wrong_secret]),
    }
    outcomes = run_ranks(2, job, mistakes)

    for cause, (url, options) in mistakes.items():
        at_resume, at_save = zip(*(of_rank[cause] for of_rank in outcomes), strict=True)
        assert_storage_error(at_save, cause, url)
        if options[0] == options[1]:  # The first rank alone looks into an empty run.
            assert_storage_error(at_resume, cause, url)


def test_secrets_are_in_no_log_error_or_stored_file(faulty):
    def job(rank, url, options):
        logging.basicConfig(level=logging.DEBUG, stream=(log := io.StringIO()), force=True)
        with waypost.Checkpointer(url, half(rank, 0), storage_options=options) as checkpointer:
            saved = checkpointer.save(1).wait()
            with pytest.raises(waypost.StorageError, match="Odd") as failure:
                checkpointer.save(2).wait()
        report = waypost.load(saved, half(rank, 0))
        return f"{log.getvalue()} {whole_story(failure.value)} {saved!r} {report!r} {checkpointer!r}"

    secrets = [ACCESS_KEY, SECRET_KEY, token := "dummy-session-token"]
    quoting = faults.refuse(503, "Odd", " ".join(secrets), CanonicalRequest=" ".join(secrets))
    faulty.proxy.inject(quoting, "^PUT .*step_00000002.*shard_001", times=None)
    told = run_ranks(2, job, faulty.url, faulty.options(session_token=token, retry_for="200ms"))

    stored = [get(faulty.direct, key).decode("latin-1") for key in keys_under(faulty.direct)]
    assert "Saved step 1" in told[0] and "Trying again" in told[1] and len(stored) >= 5
    assert any(request.headers.get("x-amz-security-token") == token for request in faulty.proxy.seen)
    assert [secret for secret in secrets for text in told + stored if secret in text] == []
