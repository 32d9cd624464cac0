import os

import pytest

# Tests run in parallel, and results must not depend on the number of cores.
os.environ["OMP_NUM_THREADS"] = "1"
# huggingface_hub's HTTP client raises OverflowError when it connects with a timeout of more than 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


def pytest_addoption(parser):
    parser.addoption("--rehearse-gpu", action="store_true", help="run the GPU tests on the CPU")


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["TRIMTAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def gpu_device(request):
    """Returns "cuda", or "cpu" in a rehearsal."""
    import torch

    if request.config.getoption("--rehearse-gpu"):
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return "cuda"
