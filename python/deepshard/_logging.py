"""The logger that receives the engine's lines."""

import logging

logger = logging.getLogger("deepshard")
if not logger.handlers:
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("deepshard: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def log_engine_line(line: bytes) -> None:
    text = line.decode(errors="replace")
    logger.log(logging.WARNING if "warning:" in text else logging.INFO, "%s", text)
