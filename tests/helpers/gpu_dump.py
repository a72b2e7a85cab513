"""Writes a GPU core dump as `cudacoredump.h` describes it, around a real cubin."""

import struct
from dataclasses import dataclass

LOADED_AT = 0x7F00_0000_0000
SECTION = struct.Struct("<IIQQQQIIQQ")
CUBIN, BACKTRACE, DEVICES, CONTEXTS, SMS, GRIDS, BLOCKS, WARPS, LANES, MODULES = range(7, 17)
REGISTERS, PREDICATES, UNIFORM_REGISTERS, UNIFORM_PREDICATES, METADATA = 5, 17, 19, 20, 22
SM_COUNT = 8
SECRET = b"a value in a register"


def load(cubin):
    """The cubin as the driver relocates it, and the address of each function."""
    image, functions = bytearray(cubin), {}
    start, count = struct.unpack_from("<Q", image, 40)[0], struct.unpack_from("<H", image, 60)[0]
    sections = [SECTION.unpack_from(image, start + 64 * index) for index in range(count)]
    code = {index: LOADED_AT + it[4] for index, it in enumerate(sections) if it[2] & 4}
    for index, address in code.items():
        struct.pack_into("<Q", image, start + 64 * index + 16, address)
    [(*_, table, size, names, _, _, _)] = [it for it in sections if it[1] == 2]
    for at in range(table, table + size, 24):
        name, kind, _, section, value = struct.unpack_from("<IBBHQ", image, at)
        struct.pack_into("<Q", image, at + 8, value := value + code.get(section, 0))
        if kind & 15 == 2:
            functions[image[sections[names][4] + name :].split(b"\0")[0].decode()] = value
    for *_, offset, size, _, target, _, _ in (it for it in sections if it[1] == 4 and it[7] not in code):
        for at, _, symbol, addend in struct.iter_unpack("<QIIq", image[offset : offset + size]):
            value = struct.unpack_from("<Q", image, table + 24 * symbol + 8)[0]
            struct.pack_into("<Q", image, sections[target][4] + at, value + addend)
    return bytes(image), functions


@dataclass
class Lanes:
    count: int
    address: int
    callers: tuple = ()
    exception: int = 0


def write(path, image, entry, blocks, error_address=0, lost_exception=0):
    """`blocks` has the warps of each block by its index. A warp is a list of `Lanes`, of which the first are active."""
    sections, body, names = [bytes(64)], bytearray(64), bytearray(b"\0.shstrtab\0.strtab\0")

    def add(name, kind, entries, parent=(0, 0)):
        size, data = 0 if kind == METADATA else len(entries[0]) if entries else 24, b"".join(entries)
        kind += 1 << 31
        sections.append(SECTION.pack(len(names), kind, 0, 0, len(body), len(data), *parent, 1, size))
        names.extend(f".cudbg.{name}\0".encode())
        body.extend(data)
        return [(len(sections) - 1, position) for position in range(len(entries))]

    add("meta", METADATA, [struct.pack("<Q6I", 0, 580, 0, 13, 0, 0, 1_700_000_000)])
    limits = SM_COUNT, 64, 32, 255, 8, 9, 0, 16, 0, 63, 8, 0, 0
    [device] = add("devtbl", DEVICES, [struct.pack("<3Q16I", 1, 6, 12, 0, 0, 0, *limits)])
    [context] = add("ctxtbl", CONTEXTS, [struct.pack("<4Q2I", 5, 0, 0, 0, 0, 100)], device)
    [module] = add("modtbl", MODULES, [struct.pack("<Q", 6)], context)
    add("relfimg", CUBIN, [image], module)
    shape = max(blocks, default=0) + 1, 1, 1, 32 * max(map(len, blocks.values()), default=1), 1, 1
    grid = struct.pack("<7Q20I", 1, 5, 7, entry, 6, 0, 0, 2, 0, 2, 8, *shape, *[0] * 10)
    add("gridtbl", GRIDS, [grid] if blocks else [], device)
    fault = lost_exception, bool(lost_exception), error_address
    sms = [struct.pack("<4IQ4IQ", sm, 0, *fault, 0, 0, 0, 0, 0) for sm in range(SM_COUNT)]
    for sm, (index, warps) in zip(add("smtbl", SMS, sms, device), blocks.items(), strict=False):
        [block] = add("ctatbl", BLOCKS, [struct.pack("<Q12I", 1, index, *[0] * 11)], sm)
        entries = []
        for number, warp in enumerate(warps):
            masks = (1 << sum(lanes.count for lanes in warp)) - 1, (1 << warp[0].count) - 1
            has_error = any(lanes.exception for lanes in warp)
            entries.append(struct.pack("<Q14I", error_address, number, *masks, 0, has_error, 0, 8, *[0] * 7))
        for number, (parent, warp) in enumerate(zip(add("wptbl", WARPS, entries, block), warps, strict=True)):
            add("uregs", UNIFORM_REGISTERS, [bytes(4)] * 63, parent)
            add("upred", UNIFORM_PREDICATES, [bytes(4)] * 8, parent)
            each = [lanes for lanes in warp for _ in range(lanes.count)]
            entries = [
                struct.pack(
                    "<2Q10I", it.address, 0, lane, 32 * number + lane, 0, 0, it.exception, len(it.callers), 0, 0, 1, 0
                )
                for lane, it in enumerate(each)
            ]
            for lane, it in zip(add("lntbl", LANES, entries, parent), each, strict=True):
                add("regs", REGISTERS, [SECRET.ljust(32)], lane)
                add("pred", PREDICATES, [bytes(4)] * 8, lane)
                add(
                    "bt",
                    BACKTRACE,
                    [struct.pack("<2Q2I", 0, to, level, 0) for level, to in enumerate(it.callers)],
                    lane,
                )
    for name, data in (11, b"\0H200\0GH100\0sm_90\0"), (1, names):
        sections.append(SECTION.pack(name, 3, 0, 0, len(body), len(data), 0, 0, 1, 0))
        body.extend(data)
    # The driver does not align the section headers.
    body.extend(bytes(-len(body) % 8 + 7))
    counts = 64, 0, 0, 64, len(sections), len(sections) - 1
    body[:64] = b"\x7fELF\2\1\1\x33\7".ljust(16, b"\0") + struct.pack(
        "<HHIQQQI6H", 4, 190, 1, 0, 0, len(body), 0, *counts
    )
    path.write_bytes(body + b"".join(sections))
    return path
