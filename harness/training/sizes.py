"""Amounts of memory, as users type them."""

import re

from harness.errors import UsageError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *([kmgt])(i?b?)", re.IGNORECASE)


def parse_size(text: str) -> int:
    """G and GiB are powers of 1024, and GB is a power of 1000."""
    found = _SIZE.fullmatch(text.strip())
    if not found or float(found[1]) == 0:
        raise UsageError(f"memory_limit must be a size such as 4G, 512MiB or 1.5GB, not {text!r}")
    base = 1000 if found[3].lower() == "b" else 1024
    return round(float(found[1]) * base ** ("kmgt".index(found[2].lower()) + 1))


def normalise_size(text: str) -> str:
    """One spelling for each size, so that 4g and 4096MiB are the same run."""
    size = parse_size(text)
    for power, letter in reversed(list(enumerate("KMGT", 1))):
        for base, unit in ((1024, "iB"), (1000, "B")):
            number = round(size / base**power, 3)
            if number >= 1 and round(number * base**power) == size:
                return f"{number:.10g}{letter}{unit}"
    return f"{size / 1000:.3f}KB"
