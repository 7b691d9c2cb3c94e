"""JobKit's own logger, and output for a terminal, which stored text must not act on."""

import logging
import re

log = logging.getLogger("jobkit")

# Control characters, lone surrogates, line separators, and the marks that reorder text.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


def printable(text: object, *, lines: bool = False) -> str:
    """Shows each control character as its escape. With `lines`, line breaks and tabs stay."""
    kept = "\n\t" if lines else ""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in kept else ascii(found[0])[1:-1], str(text))


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), lines=True)


def start_logging(level: str) -> None:
    """Does nothing if the app has set up logging itself."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s [%(process)d] %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])
