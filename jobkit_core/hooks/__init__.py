"""Calls into the app's code: its dependency injection, its filters and its signal receivers."""
