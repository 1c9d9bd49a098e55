import os
import secrets
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and TAO's files, which is not part of the repository."""
    folder = Path(os.environ.get("DINO_EXTEND_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip("the shared data folder is absent")
    return folder


@pytest.fixture(scope="session")
def fo(tmp_path_factory):
    """FiftyOne, with a database and a zoo folder of this run's own. Processes that a test starts share them."""
    if not os.environ.get("FIFTYONE_DATABASE_URI"):
        pytest.skip("FiftyOne needs a database: run the tests through scripts/with_mongodb.sh")
    config = {
        "database_name": f"dino-extend-tests-{secrets.token_hex(4)}",
        "dataset_zoo_dir": str(tmp_path_factory.mktemp("zoo")),
        "do_not_track": True,
        "show_progress_bars": False,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in config.items():
            patch.setenv(f"FIFTYONE_{name.upper()}", str(value))
        fiftyone = pytest.importorskip("fiftyone")
        for name, value in config.items():  # in case something imported it earlier
            setattr(fiftyone.config, name, value)
        yield fiftyone
        fiftyone.core.odm.get_db_client().drop_database(config["database_name"])
