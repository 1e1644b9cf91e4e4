import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from lorentzflow import _C

LEVELS = _C.cpu_levels()
BEST_LEVEL = next(iter(LEVELS.values()))

# "cpu" is the best SIMD level. The two extra emulator settings reach, at small sizes, the paths
# that a GPU takes on large problems: several panels, and products from cuBLAS.
MAIN = ["cpu", "emulated", "cuda"]
ROW_BACKENDS = [*MAIN, *list(LEVELS)[1:], "composite"]
PAIR_BACKENDS = [*ROW_BACKENDS, "emulated-panels", "emulated-blas"]


@dataclass
class Backend:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def emulated(self):
        return self.name.startswith("emulated")

    @property
    def raises_on_values(self):
        return not self.emulated and self.name not in ("cuda", "composite")

    def put(self, value):
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def __call__(self, op, *args, **kwargs):
        """Runs `op` on this back end; arguments and results, and so gradients, are on the CPU."""
        result = op(*map(self.put, args), **{k: self.put(v) for k, v in kwargs.items()})
        if isinstance(result, tuple):
            return type(result)(*(part.cpu() for part in result))
        return result.cpu()


def pytest_addoption(parser):
    parser.addoption("--backend", help="run only the tests of this back end, such as cuda")


def pytest_collection_modifyitems(config, items):
    only = config.getoption("--backend")

    def backend_of(item):
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        return next((v for k, v in parameters.items() if k.endswith("backend")), "cpu")

    if only:
        items[:] = [item for item in items if backend_of(item) == only]
    if not torch.cuda.is_available():
        for item in items:
            if backend_of(item) == "cuda":
                item.add_marker(pytest.mark.skip(reason="no GPU"))


def use(name):
    backend = Backend(name)
    if backend.emulated:
        import emulated_cuda

        emulated_cuda.tune(always_blas=name.endswith("blas"), small_panels=name != "emulated")
        _C.set_cpu_backend(emulated_cuda.backend)
    else:
        _C.set_cpu_backend(None if name == "composite" else LEVELS.get(name, BEST_LEVEL))
    yield backend
    _C.set_cpu_backend(BEST_LEVEL)


def backend_fixture(names):
    @pytest.fixture(params=names)
    def fixture(request):
        yield from use(request.param)

    return fixture


backend = backend_fixture(MAIN)
row_backend = backend_fixture(ROW_BACKENDS)
pair_backend = backend_fixture(PAIR_BACKENDS)
host_backend = backend_fixture(["cpu", *list(LEVELS)[1:]])
real_backend = backend_fixture(["cpu", "cuda"])
gpu_backend = backend_fixture(["cuda"])
emulated_backend = backend_fixture(["emulated"])
device_backend = backend_fixture(["emulated", "cuda"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def clip_features():
    """Unit CLIP features of 500 COCO images, and of their captions."""
    folder = os.environ.get("LORENTZFLOW_TEST_DATA")
    if not folder:
        pytest.skip("LORENTZFLOW_TEST_DATA is not set")
    return torch.from_numpy(np.load(Path(folder) / "clip-coco-pairs.npy")).float()
