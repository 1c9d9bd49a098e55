import pytest
import torch

from dino_extend import DinoModule, train
from tests.training.runs import write_experiment


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Weights are compared bit for bit between processes, and tiny models gain nothing from more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def spec(tmp_path):
    return write_experiment(tmp_path)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """`unbroken(*overrides)` is the result of a run that nothing disturbed. Each is trained only once."""
    results = {}

    def run(*overrides):
        if overrides not in results:
            results[overrides] = train(write_experiment(tmp_path_factory.mktemp("unbroken")), overrides)
        return results[overrides]

    return run


@pytest.fixture
def once(monkeypatch):
    """`once(hook, step, action)` calls `action(module)` the first time that a hook runs after that many steps."""

    def arrange(hook, step, action):
        original, waiting = getattr(DinoModule, hook), [action]

        def replacement(module, *args, **kwargs):
            if waiting and module.global_step == step:
                waiting.pop()(module)
            return original(module, *args, **kwargs)

        monkeypatch.setattr(DinoModule, hook, replacement)

    return arrange
