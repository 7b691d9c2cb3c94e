"""Makes PyMySQL give up on a silent server within what is left of `store_timeout`.

Its public timeouts are fixed when it connects, so this replaces the two private attributes that hold them.
pyproject.toml bounds its version for that reason, and tests/stores/test_private_apis.py checks both.
"""

from typing import Any

import pymysql

from jobkit_core.stores.retries import Retrier


class TimedConnection(pymysql.Connection):
    # The driver looks at these before each read and write.
    _read_timeout = _write_timeout = property(lambda self: self.retrier.remaining, lambda self, value: None)

    def __init__(self, retrier: Retrier, **parameters: Any) -> None:
        self.retrier = retrier
        parameters["connect_timeout"] = retrier.remaining
        super().__init__(**parameters)
