import codecs

import pytest

from treesearch import InvalidRequest, NotFound
from treesearch.decoding import decode
from treesearch.local_files import read_text


@pytest.mark.parametrize(
    "mark, encoding",
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_every_mark_and_line_ending_gives_the_same_text(mark, encoding):
    assert decode(mark + "é\r\n🌳\r\u2028\n".encode(encoding)) == "é\n🌳\n\u2028\n"


def test_a_named_encoding_is_pythons_and_a_mark_overrides_it():
    assert decode(b"\x80\xe9", "latin-1") == "\x80é"
    assert decode("é".encode("utf-8-sig"), "latin-1") == "é"


def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path):
    with pytest.raises(NotFound, match=r"cannot read .*notes"):
        read_text(tmp_path / "notes")
    (tmp_path / "notes").write_bytes(codecs.BOM_UTF8 + b"one\ntwo\n\xe9")
    with pytest.raises(InvalidRequest, match="notes, line 3: this is not UTF-8"):
        read_text(tmp_path / "notes")
