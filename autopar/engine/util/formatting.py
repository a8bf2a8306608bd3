"""Human-readable sizes, durations, counts and tables."""

from collections.abc import Sequence


def _scaled(number: float, base: int, units: Sequence[str]) -> str:
    power = next((power for power in range(len(units)) if number < base ** (power + 1)), len(units) - 1)
    return f"{number / base**power:.{1 if power else 0}f} {units[power]}"


def size_text(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def time_text(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else _scaled(seconds * 1e6, 1000, ("us", "ms"))


def number_text(number: float) -> str:
    """Three digits or more, and from a million on in words: 0.25, 12,346, 1.5 trillion."""
    if number < 100:
        return f"{number:.3g}"
    for size, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if number >= size:
            return f"{number_text(number / size)} {word}"
    return f"{number:,.0f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
