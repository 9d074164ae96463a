"""Makes users' text safe to show on a terminal or a page."""


def printable(text: str) -> str:
    """One line in which a name from a user's file cannot move the cursor."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
