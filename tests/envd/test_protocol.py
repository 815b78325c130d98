from hypothesis import given, settings
from hypothesis import strategies as st

from envd.protocol import Deframer, frame

awkward = st.lists(st.sampled_from(b"\xc1\xf5\x01\x02a"), min_size=1).map(bytes) | st.binary(min_size=1)
repeatable = settings(derandomize=True, deadline=None, database=None)


@repeatable
@given(st.lists(awkward), st.integers(1, 20))
def test_frames_survive_any_splitting(payloads, step):
    stream, deframer = b"".join(map(frame, payloads)), Deframer()
    assert [found for at in range(0, len(stream), step) for found in deframer.feed(stream[at : at + step])] == payloads


@repeatable
@given(awkward, awkward)
def test_a_frame_is_found_after_any_garbage(garbage, payload):
    deframer = Deframer()
    deframer.feed(garbage)
    assert deframer.feed(frame(payload))[-1] == payload


def test_frames_are_bounded():
    deframer = Deframer(limit=10)
    assert deframer.feed(frame(b"\xc1" * 10) + frame(b"x" * 11)) == [b"\xc1" * 10, b""]
    assert deframer.feed(b"never ending" * 2) == [b""]
    assert deframer.feed(frame(b"next")) == [b"next"]
