import pytest

from tests.s3 import S3Server, isolate, line_to


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch)
        with S3Server(tmp_path_factory.mktemp("s3")) as server:
            yield server


@pytest.fixture
def line(s3):
    with line_to(s3.port) as line:
        yield line
