from contextlib import AsyncExitStack

import pytest

from tests.s3 import S3Server, isolate, line_to
from treesearch.service import Service
from treesearch.settings import Settings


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


@pytest.fixture
async def new_service(tmp_path):
    """Opens a service with no VMs. Those given `shared=True` have one repository."""
    async with AsyncExitStack() as stack:

        async def new_service(name, shared=False, **more):
            more = {"repository": str(tmp_path / "shared") if shared else None} | more
            settings = Settings(data_dir=tmp_path / name, **more)
            service = await stack.enter_async_context(Service.open(settings, with_vms=False))
            if settings.repository:
                await stack.enter_async_context(service.replicator.running())
            return service

        yield new_service
