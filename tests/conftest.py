import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache of conversions and digests."""
    os.environ["LAYERLINE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
