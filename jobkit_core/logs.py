"""The logger for everything that JobKit itself reports."""

import logging

log = logging.getLogger("jobkit")
