import pytest
from hypothesis import HealthCheck, settings

from rollbook.infra.store import FileStore

pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.get_closest_marker("timeout"))  # the longest first, so that none runs alone
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu:
        import torch

        if not torch.cuda.is_available():
            for item in on_gpu:
                item.add_marker(pytest.mark.skip(reason="there is no CUDA device"))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(tmp_path):
    return FileStore(tmp_path)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import make_model

    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    return torch.device(request.param)


@pytest.fixture(scope="session")
def sglang_server(tiny_model, tmp_path_factory):
    from tests.support.sglang import server

    with server(tiny_model, tmp_path_factory.mktemp("sglang")) as launched:
        yield launched


@pytest.fixture(scope="session")
def brokers(tmp_path_factory):
    from tests.support.services import kafka_cluster

    with kafka_cluster(tmp_path_factory.mktemp("kafka"), 3) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.support.services import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as environment:
        yield environment
