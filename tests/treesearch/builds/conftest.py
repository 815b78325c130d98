import pytest

from tests.treesearch.builds import registries


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with registries.serving(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def proxy(registry):
    with registries.in_front_of(registry) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def locked(registry):
    """The same images, for a token. Those under `public/` need no login."""
    with registries.with_tokens(registry.folder) as locked:
        yield locked


@pytest.fixture(scope="session")
def busybox():
    return registries.busybox_layer()


@pytest.fixture
def build(client, tmp_path, request):
    """Builds a Dockerfile beside some files, and gives the root of a tree on the result. `build.log` has the lines."""

    def build(dockerfile, files=None, name=request.node.originalname, **options):
        for path, text in {"Dockerfile": dockerfile, **(files or {})}.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        build.log = []
        build.template = client.build(tmp_path, name, on_log=build.log.append, **options)
        return client.tree(template=name).root

    return build
