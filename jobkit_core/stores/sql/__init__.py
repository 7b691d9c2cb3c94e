"""The SQL store. Each database has a folder with its `Connections` and its `Dialect`."""
