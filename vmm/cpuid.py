"""The CPU features that KVM offers a guest, as a mask short enough for every manifest."""

import fcntl
import struct
from functools import cache

_GET_SUPPORTED_CPUID = 0xC008AE05
_MAX_ENTRIES = 256
_HEADER, _ENTRY = struct.Struct("II"), struct.Struct("II4x4I12x")
_EAX, _EBX, _ECX, _EDX = range(4)

# Only what a running guest would fault without. Mitigations, hints, and instructions that a kernel or microcode update
# hides but still carries out (TSX, RDRAND, RDSEED) come and go on one machine, and would lock it out of its own nodes.
# Stored masks count these in order, so a new feature goes in a new row at the end.
_REGISTERS = (
    (1, 0, _ECX, {"pni": 0, "pclmulqdq": 1, "ssse3": 9, "fma": 12, "cx16": 13, "pcid": 17, "sse4_1": 19}),
    (1, 0, _ECX, {"sse4_2": 20, "movbe": 22, "popcnt": 23, "aes": 25, "xsave": 26, "avx": 28, "f16c": 29}),
    (7, 0, _EBX, {"fsgsbase": 0, "bmi1": 3, "avx2": 5, "smep": 7, "bmi2": 8, "invpcid": 10, "avx512f": 16}),
    (7, 0, _EBX, {"avx512dq": 17, "adx": 19, "smap": 20, "avx512ifma": 21, "clflushopt": 23, "clwb": 24}),
    (7, 0, _EBX, {"avx512cd": 28, "sha_ni": 29, "avx512bw": 30, "avx512vl": 31}),
    (7, 0, _ECX, {"avx512vbmi": 1, "umip": 2, "pku": 3, "avx512_vbmi2": 6, "shstk": 7, "gfni": 8, "vaes": 9}),
    (7, 0, _ECX, {"vpclmulqdq": 10, "avx512_vnni": 11, "avx512_bitalg": 12, "avx512_vpopcntdq": 14, "la57": 16}),
    (7, 0, _ECX, {"rdpid": 22, "movdiri": 27, "movdir64b": 28}),
    (7, 0, _EDX, {"avx512_vp2intersect": 8, "serialize": 14, "ibt": 20, "amx_bf16": 22, "avx512_fp16": 23}),
    (7, 0, _EDX, {"amx_tile": 24, "amx_int8": 25}),
    (7, 1, _EAX, {"sha512": 0, "sm3": 1, "sm4": 2, "avx_vnni": 4, "avx512_bf16": 5, "cmpccxadd": 7, "fred": 17}),
    (7, 1, _EAX, {"amx_fp16": 21, "avx_ifma": 23, "lam": 26}),
    (7, 1, _EDX, {"avx_vnni_int8": 4, "avx_ne_convert": 5, "amx_complex": 8, "avx_vnni_int16": 10, "avx10": 19}),
    (0xD, 1, _EAX, {"xsaveopt": 0, "xsavec": 1, "xgetbv1": 2, "xsaves": 3}),
    (0x80000001, 0, _ECX, {"lahf_lm": 0, "abm": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21}),
    (0x80000001, 0, _EDX, {"pdpe1gb": 26, "rdtscp": 27}),
)
_FEATURES = {name: (leaf, index, word, bit) for leaf, index, word, bits in _REGISTERS for name, bit in bits.items()}


@cache
def offered() -> str | None:
    """None where KVM cannot be asked, and so runs no guest either."""
    table = bytearray(_HEADER.pack(_MAX_ENTRIES, 0) + bytes(_ENTRY.size * _MAX_ENTRIES))
    try:
        with open("/dev/kvm", "r+b", buffering=0) as kvm:
            fcntl.ioctl(kvm, _GET_SUPPORTED_CPUID, table)
    except OSError:
        return None
    entries = table[_HEADER.size :][: _ENTRY.size * _HEADER.unpack_from(table)[0]]
    leaves = {(leaf, index): words for leaf, index, *words in _ENTRY.iter_unpack(entries)}
    present = (leaves.get((leaf, index), [0] * 4)[word] >> bit & 1 for leaf, index, word, bit in _FEATURES.values())
    return f"{sum(bit << position for position, bit in enumerate(present)):x}"


def names(mask: str) -> set[str]:
    return {name for position, name in enumerate(_FEATURES) if int(mask, 16) >> position & 1}
