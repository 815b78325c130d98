from vmm.monitors.firecracker.kvmclock import without_realtime


def crc64(data):
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x95AC9329AC4BC9B5 if crc & 1 else 0)
    return crc.to_bytes(8, "little")


def state(flags, rest=b"the vCPUs and the devices"):
    clock = b"uptime.." + flags.to_bytes(8, "little") + b"realtimehost tsc" + bytes(16)
    body = b"the timer" + (48).to_bytes(8, "little") + clock + (520).to_bytes(8, "little") + rest
    return body + crc64(body)


def test_only_the_flag_and_the_checksum_change():
    assert crc64(b"123456789") == 0xE9C6D914C4B8D9CA.to_bytes(8, "little")  # CRC-64/Jones's published check value
    assert without_realtime(state(12)) == state(8)
    assert without_realtime(state(0)) == state(0)
    assert without_realtime(b"another format") == b"another format"


def test_a_likeness_in_the_guests_registers_is_left_alone():
    assert without_realtime(state(0, rest=state(12))) == state(0, rest=state(12))
