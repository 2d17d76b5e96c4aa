"""Replicated state is fetched once for the whole job, and no trouble with that shortcut changes a load."""

import logging.handlers
import os
import socket

import pytest
import torch
from kit import assert_same, caught, whole
from ranks import Died, run_ranks
from storage.faulty import damage, keys_under
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from waypost.cluster import relay
from waypost.storage.locations import open_store
from waypost.storage.remote.store import RemoteStore


def build(rank, seed, hybrid=False):
    """About 24 MB, of which only the norm's buffers differ by rank."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(700, 700) for _ in range(4)), nn.BatchNorm1d(700))
    if hybrid:
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard")))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 700)).square().sum().backward()
    optimizer.step()
    model[-1].running_mean += rank
    return {"model": model, "optim": optimizer}


def contents(state):
    return whole([dict(state["model"].state_dict()), state["optim"].state_dict()["state"]])


def save_and_load(rank, url, options, *, hybrid=False, trouble=lambda rank: None):
    saved, loaded = build(rank, 0, hybrid), build(0, 1, hybrid)
    waypost.save(url, saved, storage_options=options)
    # Many more requests than threads, as for a real model.
    RemoteStore.hints = waypost.storage.ReadHints(request_bytes=512 << 10, gap_bytes=0, parallel=4)
    seen = trouble(rank)
    waypost.load(url, loaded, storage_options=options)
    assert_same(contents(loaded), contents(saved))
    return seen


def traffic(faulty, ranks=4, **how):
    """What the ranks return, and the bytes of shards written and fetched as multiples of one copy of the state."""
    url, options = faulty.url, faulty.options()
    returned = run_ranks(ranks, lambda rank: save_and_load(rank, url, options, **how))
    return returned, *(count / (3 * 4 * 700 * 700 * 4) for count in faulty.proxy.shard_bytes())


@pytest.mark.parametrize("hybrid", [False, True])
def test_each_byte_is_written_once_and_fetched_once(faulty, hybrid):
    _, written, fetched = traffic(faulty, hybrid=hybrid)
    assert 1 < written < 1.02 and 1 < fetched < 1.15, "each rank adds the headers, and the blocks of its own buffers"


def test_it_can_be_turned_off(faulty, monkeypatch):
    monkeypatch.setenv(relay.SWITCH, "0")
    assert traffic(faulty, 2)[2] > 2
    monkeypatch.setenv(relay.SWITCH, "off")
    with pytest.raises(ValueError, match="WAYPOST_RELAY='off' must be 0 or 1"):
        relay._is_on()


def spoil_what_rank_1_receives(rank):
    receive, spoiled = relay.receive, []

    def spoiling(connection, buffer):
        receive(connection, buffer)
        if rank == 1 and len(buffer) > 100_000 and not spoiled:
            buffer[5] ^= 1
            spoiled.append(True)

    relay.receive = spoiling
    return spoiled


def test_a_rank_that_receives_wrong_bytes_fetches_the_right_ones_and_passes_them_on(faulty):
    spoiled, _, fetched = traffic(faulty, trouble=spoil_what_rank_1_receives)
    assert spoiled == [[], [True], [], []]
    assert 1.2 < fetched < 1.5, "rank 1 fetches the model, a third of the state, and rank 3 below it nothing"


def block_rank_0(rank):
    def refused(*_):
        raise ConnectionRefusedError

    relay._CONNECT_S = 0.5
    if rank == 0:
        socket.create_connection = refused
    logging.getLogger("waypost").addHandler(log := logging.handlers.BufferingHandler(9))
    return log.buffer


def test_ranks_that_cannot_reach_each_other_read_for_themselves_and_say_so(faulty):
    logs, _, fetched = traffic(faulty, 2, trouble=block_rank_0)
    assert "Rank 1 was not reached at 127.0.0.1" in logs[1][0].getMessage()
    assert fetched > 2


def test_damage_in_the_store_makes_the_whole_tree_fall_back(faulty):
    url, options = faulty.url, faulty.options()

    def work(rank):
        states = [build(rank, seed) for seed in range(3)]
        for step in (0, 1):
            waypost.save(url, states[step], step=step, storage_options=options)
        if rank == 0:
            store = open_store(url, options)
            damage(store, next(key for key in keys_under(store) if "0001-a" in key and "optim.shard_002" in key))
        report = waypost.load(url, states[2], storage_options=options)
        assert_same(contents(states[2]), contents(states[0]))
        return report.step, len(report.damaged)

    assert run_ranks(4, work) == [(0, 1)] * 4


def test_a_rank_that_dies_in_the_tree_is_named_by_all(faulty):
    url, options = faulty.url, faulty.options()

    def die(rank):
        if rank == 1:
            relay.Relay.send = lambda *_: os._exit(9)

    outcomes = run_ranks(4, lambda rank: caught(save_and_load, rank, url, options, trouble=die), may_die=True)
    assert isinstance(outcomes.pop(1), Died)
    assert all(name == "RankError" and "rank 1 died" in text for name, text in outcomes), outcomes
