import pytest

from jobkit_core.settings import Settings
from jobkit_core.stores.sql.store import SqlStore
from jobkit_core.stores.suite import StoreContract
from tests.support.sql import sync_url
from tests.support.stores import STORES, only_on


@only_on(*dict.fromkeys([*STORES, "pgbouncer", "mongo"]))
class TestContract(StoreContract):
    @pytest.fixture
    def store(self, make_kit):
        return make_kit(store_timeout=100).runtime.store


@only_on("sqlite", "postgres", "mysql")
class TestGenericSql(StoreContract):
    @pytest.fixture
    def store(self, url, tmp_path, closing):
        return closing(SqlStore(Settings(url=sync_url(url), store_timeout=100), tmp_path))
