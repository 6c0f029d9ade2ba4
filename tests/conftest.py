import importlib.metadata
import os
from pathlib import Path

import hypothesis
import pytest

# Many tests, and the processes that they start, compile the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Compiling is most of the suite's time, and these cut it to a third. CI checks the installed wheel without them.
OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false" * importlib.metadata.version("jaxlib").startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1" + OLD_EMITTERS)
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leaves all but the first case of a slow test to `make test-thorough`."""
    seen = set()
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if item.function in seen and marks & {"thorough", "mostly_thorough"}:
            item.add_marker(pytest.mark.thorough)
            if "every_case" not in marks:
                item.add_marker(pytest.mark.long)
        seen.add(item.function)


@pytest.fixture
def optimized():
    """For a test that spends its time running rather than compiling."""
    import jax

    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
