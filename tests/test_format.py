"""A second reader, written from docs/format.md alone, must agree with ours on a real recording."""

import itertools
import struct
import zlib
from collections import Counter

from support import ROOT, check

RECORDING = ROOT / "tests/fixtures/train.cuflow"


def varint(data):
    value = 0
    for shift in itertools.count(0, 7):
        byte = next(data)
        value |= (byte & 127) << shift
        if byte < 128:
            return value


def take(data, count):
    return bytes(itertools.islice(data, count))


def integers(data, encoding, count):
    values = []
    base = varint(data) if encoding & 4 else 0
    if encoding & 4:
        planes = bytes(data)
        values = [int.from_bytes(planes[place::count], "little") for place in range(count)]
    while len(values) < count:
        values += [varint(data)] * (varint(data) if encoding & 2 else 1)
    if encoding & 1:
        values = itertools.accumulate((value >> 1) ^ -(value & 1) for value in values)
    return [(base + value) % 2**64 for value in values]


def columns(payload):
    data, found = iter(payload), {}
    while head := take(data, 4):
        field, part, holds, encoding = head
        count = varint(data)
        body = iter(take(data, varint(data)))
        strings = holds == 1 and [b""] + [take(body, varint(body)) for _ in range(count)]
        if holds < 2:
            found[field, part] = strings or integers(body, encoding, count)
    return found


def chunks(data):
    assert data[:12] == b"\x89CUFLOW\n\x01\0\0\0"
    assert data[-16:-12] == b"\xcfend"
    offset, seen = 12, set()
    while offset < len(data) - 16:
        header = data[offset : offset + 64]
        mark, kind, length, rows, checksum, own_checksum = struct.unpack("<4s3I40x2I", header)
        payload = data[offset + 64 : offset + 64 + length]
        assert (mark, checksum, own_checksum) == (b"\xcfchk", zlib.crc32(payload), zlib.crc32(header[:60]))
        if header not in seen:
            yield kind, rows, columns(payload)
        seen.add(header)
        offset += 64 + length


def test_the_specification_is_enough_to_read_a_recording():
    read = list(chunks(RECORDING.read_bytes()))
    rows = Counter()
    for kind, count, _ in read:
        rows[kind] += count
    summary = check(RECORDING)
    assert [rows[kind] for kind in (64, 65, 66, 68, 69)] == [
        summary[key] for key in ("kernels", "copies", "memsets", "api_calls", "ranges")
    ]

    def column(kind, field):
        return [(chunk, value) for found, _, chunk in read if found == kind for value in chunk[field, 0]]

    names = {symbol: chunk[0, 0][text] for (chunk, symbol), (_, text) in zip(column(4, 1), column(4, 2), strict=True)}
    calls = {id: names[symbol] for (_, id), (_, symbol) in zip(column(68, 2), column(68, 6), strict=True)}
    assert all(b"Launch" in calls[id] for _, id in column(64, 2))
    assert Counter(chunk[0, 0][text] for chunk, text in column(69, 6))[b"forward"] == 20
