import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# As an oracle, cuDNN would otherwise round to TF32 and loosen the bounds that depend on its error.
torch.backends.cudnn.allow_tf32 = False

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)], scope="session")
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def traced_at_once(monkeypatch):
    """Stacks and drop-ins of the user's classes skip their time in the loop."""
    from marlx._stacking import _warm_up

    for name in ("_WORK_BEFORE_TRACING", "_WORK_BETWEEN_TRACES", "_CALLS_BETWEEN_STAND_INS"):
        monkeypatch.setattr(_warm_up, name, 0)


@pytest.fixture(params=["cold", "warm"])
def is_warm(request):
    """Runs a test on the loop, and on the traced graph."""
    if request.param == "warm":
        request.getfixturevalue("traced_at_once")
    return request.param == "warm"


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def compilations(monkeypatch):
    """Leaves Inductor out, which takes seconds a graph, and lists what it would have compiled."""
    from marlx._capture import _speeding

    modules = []

    def keep_as_it_is(module, inputs):
        modules.append(module)
        return module.forward

    monkeypatch.setattr(_speeding, "_compile", keep_as_it_is)
    return modules
