"""The dashboard, with no framework in it. An adapter turns its requests and responses into those of `messages`."""
