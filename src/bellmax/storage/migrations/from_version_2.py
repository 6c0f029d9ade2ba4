"""From version 2 to 3. Each setting or rule that version 3 added gets the value that version 2 ran with."""

from typing import Any

Content = dict[str, Any]


def policy(content: Content) -> Content:
    return content


def checkpoint(parts: Content) -> Content:
    return parts


def configuration(table: Content) -> Content:
    return table
