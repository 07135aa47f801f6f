"""Reading a report without a browser."""

import re


def section(path, name):
    """The text of one section."""
    markup = re.search(rf'<section id="{name}">(.*?)</section>', path.read_text(), re.DOTALL)[1]
    return " ".join(re.sub(r"<[^>]*>", " ", markup).split())
