import pytest

from dino_extend.toy.scenes import write_scenes


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny model, as transformers saves it."""
    pytest.importorskip("transformers")
    from benchmarks.families import write_random_model

    made = {}

    def folder(family, **changes):
        key = (family, *changes.items())
        if key not in made:
            made[key] = write_random_model(family, tmp_path_factory.mktemp(family) / "model", **changes)
        return made[key]

    return folder


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 8, seed=1, labelled=["circle", "triangle"])
