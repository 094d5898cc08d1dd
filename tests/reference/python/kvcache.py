"""ctypes binding of the reference library (tests/reference/cpp/kvcache/c_api.h), which KVCACHE_LIBRARY names.

    with Transceiver(MPI.COMM_WORLD) as transceiver:
        mine = transceiver.reshard(geometry, tokens, Layout(tp=2), Layout(pp=2, first_rank=2), data)

Data is the raw bytes of one rank's share, as [layers, 2, heads, tokens, head_dim]; `share` says which those are.
"""

import ctypes
import functools
import os
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import astuple, dataclass
from typing import NamedTuple


class KvCacheError(RuntimeError):
    pass


@dataclass(frozen=True)
class Geometry:
    """The whole model's cache, before sharding. `heads` counts KV heads."""

    layers: int
    heads: int
    head_dim: int
    element_bytes: int
    block_tokens: int = 16

    def blocks_for(self, tokens):
        return -(-tokens // self.block_tokens)


@dataclass(frozen=True)
class Layout:
    """One model instance. Rank first_rank + stage * tp + t is tensor-parallel rank t of that pipeline stage."""

    tp: int = 1
    pp: int = 1
    first_rank: int = 0

    @property
    def ranks(self):
        return range(self.first_rank, self.first_rank + self.tp * self.pp)


@dataclass(frozen=True)
class Request:
    """Both sides of a transfer give the same id (0 to 32767) and tokens, and each its own block table."""

    id: int
    tokens: int
    blocks: tuple[int, ...]


class Share(NamedTuple):
    layers: range
    heads: range


def share(geometry, layout, rank):
    """What a rank holds. Uneven splits favour the first ranks; with more ranks than heads, neighbours repeat one."""
    bounds = (c_int * 4)()
    _call("kv_share_of", _ints(geometry), _ints(layout), rank, bounds)
    return Share(range(*bounds[:2]), range(*bounds[2:]))


class Cache:
    """One rank's paged cache, in device or host memory as GPUMATRIX_DEVICE says."""

    def __init__(self, geometry, layout, rank, blocks):
        self._handle = c_void_p()
        self.geometry = geometry
        self.share = share(geometry, layout, rank)
        _call("kv_cache_create", _ints(geometry), _ints(layout), rank, blocks, byref(self._handle))

    def __del__(self):
        if self._handle:
            _library().kv_cache_destroy(self._handle)

    def write(self, request, data):
        data = bytes(data)
        _call("kv_cache_write", self._handle, _request(request), data, c_size_t(len(data)))

    def read(self, request):
        rows = len(self.share.layers) * 2 * len(self.share.heads) * request.tokens
        data = ctypes.create_string_buffer(rows * self.geometry.head_dim * self.geometry.element_bytes)
        _call("kv_cache_read", self._handle, _request(request), data, c_size_t(len(data)))
        return data.raw


class Transceiver:
    """Moves caches between the ranks of an mpi4py communicator, over the transport that KVCACHE_TRANSPORT names.

    Creating it, `finish`, `reshard` and `close` are collective. Keep one for many transfers: it reuses its buffers.
    """

    def __init__(self, comm):
        self.rank = comm.rank
        self._handle = c_void_p()
        self._receiving = []
        _call("kv_transceiver_create", comm.py2f(), byref(self._handle))

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        # After an error the other ranks may never join a collective close, and waiting would hide the error.
        if error_type is None:
            self.close()

    def send(self, cache, request, generation):
        _call("kv_transceiver_send", self._handle, cache._handle, _request(request), _ints(generation))

    def receive(self, cache, request, context):
        self._receiving.append(cache)  # finish writes into it
        _call("kv_transceiver_receive", self._handle, cache._handle, _request(request), _ints(context))

    def finish(self):
        _call("kv_transceiver_finish", self._handle)
        self._receiving.clear()

    def reshard(self, geometry, tokens, context, generation, data=None):
        """Context ranks give their share, generation ranks get theirs, others get None. The layouts may overlap."""
        blocks = geometry.blocks_for(tokens)
        sent = Request(0, tokens, tuple(range(blocks)))
        received = Request(0, tokens, sent.blocks[::-1])
        target = None
        if self.rank in context.ranks:
            source = Cache(geometry, context, self.rank, blocks)
            source.write(sent, data)
            self.send(source, sent, generation)
        if self.rank in generation.ranks:
            target = Cache(geometry, generation, self.rank, blocks)
            self.receive(target, received, context)
        self.finish()
        return target.read(received) if target else None

    def close(self):
        handle, self._handle = self._handle, c_void_p()
        if handle:
            _call("kv_transceiver_close", handle)


class _Request(ctypes.Structure):
    _fields_ = (("id", c_int), ("tokens", c_int), ("block_count", c_int), ("blocks", POINTER(c_int)))


def _request(request):
    count = len(request.blocks)
    return byref(_Request(request.id, request.tokens, count, (c_int * count)(*request.blocks)))


def _ints(record):
    """A C struct of nothing but ints has the layout of an array."""
    values = astuple(record)
    return (c_int * len(values))(*values)


@functools.cache
def _library():
    path = os.environ.get("KVCACHE_LIBRARY")
    if not path:
        raise KvCacheError("KVCACHE_LIBRARY is not set; point it at libkvcache.so in the build folder")
    library = ctypes.CDLL(path)
    library.kv_last_error.restype = c_char_p
    return library


def _call(function, *arguments):
    if getattr(_library(), function)(*arguments):
        raise KvCacheError(_library().kv_last_error().decode(errors="replace"))
