"""Text for terminals and logs."""


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that it can neither forge a line nor steer a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
