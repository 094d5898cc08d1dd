"""Drives the reference library from Python, on four ranks that mpi4py has set up."""

import hashlib
import itertools

import pytest
from kvcache import Cache, Geometry, KvCacheError, Layout, Request, Transceiver, share
from mpi4py import MPI

RANK = MPI.COMM_WORLD.rank
GEOMETRY = Geometry(layers=4, heads=2, head_dim=5, element_bytes=2, block_tokens=8)
ALONE = Layout(first_rank=RANK)

# What each rank of a layout holds of GEOMETRY, as (layers, heads). Written out, so that the library has no say in it.
SHARES = {
    (1, 1): [([0, 1, 2, 3], [0, 1])],
    (2, 1): [([0, 1, 2, 3], [0]), ([0, 1, 2, 3], [1])],
    (4, 1): [([0, 1, 2, 3], [head]) for head in (0, 0, 1, 1)],
    (1, 2): [([0, 1], [0, 1]), ([2, 3], [0, 1])],
    (1, 3): [([0, 1], [0, 1]), ([2], [0, 1]), ([3], [0, 1])],
    (2, 2): [([0, 1], [0]), ([0, 1], [1]), ([2, 3], [0]), ([2, 3], [1])],
}

TRANSFERS = {
    "TP2_to_PP2": (Layout(tp=2), Layout(pp=2, first_rank=2)),
    "PP2_to_TP2": (Layout(pp=2), Layout(tp=2, first_rank=2)),
    "PP3_to_TP1": (Layout(pp=3), Layout(first_rank=3)),
    "TP4_to_TP1_in_place": (Layout(tp=4), Layout()),
    "TP2PP2_to_TP4_in_place": (Layout(tp=2, pp=2), Layout(tp=4)),
}

pytestmark = pytest.mark.skipif(MPI.COMM_WORLD.size != 4, reason="needs 4 ranks")


@pytest.fixture(scope="module")
def transceiver():
    with Transceiver(MPI.COMM_WORLD) as transceiver:
        yield transceiver


def values(name, layout, tokens, geometry=GEOMETRY):
    """This rank's bytes of the request called `name`, or None outside the layout."""
    if RANK not in layout.ranks:
        return None
    layers, heads = SHARES[layout.tp, layout.pp][RANK - layout.first_rank]
    size = tokens * geometry.head_dim * geometry.element_bytes
    places = itertools.product(layers, "KV", heads)
    return b"".join(hashlib.shake_128(repr((name, place)).encode()).digest(size) for place in places)


@pytest.mark.parametrize("element_bytes", [1, 2, 4])
@pytest.mark.parametrize("name", TRANSFERS)
def test_reshard(transceiver, name, element_bytes):
    context, generation = TRANSFERS[name]
    geometry = Geometry(GEOMETRY.layers, GEOMETRY.heads, head_dim=33, element_bytes=element_bytes)
    tokens = 250
    received = transceiver.reshard(geometry, tokens, context, generation, values(name, context, tokens, geometry))
    assert received == values(name, generation, tokens, geometry)


def test_requests_in_flight_leave_their_neighbour_alone(transceiver):
    context, generation = TRANSFERS["TP2_to_PP2"]
    sending = RANK in context.ranks
    layout = context if sending else generation
    tables = [(5, 0, 3), (6,)] if sending else [(1, 6, 0), (3,)]
    requests = [Request(7, 19, tables[0]), Request(8, 2, tables[1])]
    neighbour = Request(9, 16, (2, 4))
    cache = Cache(GEOMETRY, layout, RANK, blocks=7)
    cache.write(neighbour, values(neighbour.id, layout, neighbour.tokens))
    for request in requests if sending else reversed(requests):
        cache.write(request, values(request.id if sending else "poison", layout, request.tokens))
        if sending:
            transceiver.send(cache, request, generation)
        else:
            transceiver.receive(cache, request, context)
    transceiver.finish()
    for request in [*requests, neighbour]:
        assert cache.read(request) == values(request.id, layout, request.tokens)


def test_shares():
    for (tp, pp), expected in SHARES.items():
        shares = [share(GEOMETRY, Layout(tp, pp), rank) for rank in range(tp * pp)]
        assert [(list(layers), list(heads)) for layers, heads in shares] == expected


@pytest.mark.parametrize(
    ("request_", "generation", "message"),
    [
        (Request(0, 9, (0,)), ALONE, "needs 2 blocks for 9 tokens"),
        (Request(0, 9, (0, 2)), ALONE, "block 2 of a pool of 2"),
        (Request(0, 9, (1, 1)), ALONE, "block 1 twice"),
        (Request(0, 0, ()), ALONE, "at least one token"),
        (Request(-1, 1, (0,)), ALONE, "0 to 32767, not -1"),
        (Request(0, 1, (0,)), Layout(tp=8), "needs 8 ranks, but there are 4"),
        (Request(0, 1, (0,)), Layout(tp=0), "no layout"),
    ],
    ids=["short-table", "outside-pool", "block-twice", "no-tokens", "id", "too-many-ranks", "no-ranks"],
)
def test_bad_transfer_is_refused(transceiver, request_, generation, message):
    with pytest.raises(KvCacheError, match=message):
        transceiver.send(Cache(GEOMETRY, ALONE, RANK, blocks=2), request_, generation)


def test_data_of_the_wrong_size_is_refused():
    with pytest.raises(KvCacheError, match="holds 160 bytes of request 0, not 3"):
        Cache(GEOMETRY, ALONE, RANK, blocks=1).write(Request(0, 1, (0,)), b"abc")
