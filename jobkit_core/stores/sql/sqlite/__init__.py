"""SQLite, in WAL mode with full sync."""
