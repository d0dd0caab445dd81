"""Putting a trace's text and times before people."""


def printable(text: str) -> str:
    """Return text with escapes for whatever a terminal would obey, or XML would refuse."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def duration(seconds: float) -> str:
    """Return a time to three figures."""
    if seconds >= 999.5:
        return f"{seconds:,.0f} s"
    for unit, scale in ("s", 1), ("ms", 1e-3):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{round(seconds * 1e6, 3):.3g} µs"


def counted(count: int, noun: str) -> str:
    """Return "1 race" or "2 races"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
