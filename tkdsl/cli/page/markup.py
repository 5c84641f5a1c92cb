"""Builds HTML in which every plain string is text, so that nothing from a user's file can become markup."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import Any


class Html(str):
    """Markup that is ready, and is not escaped again."""


def tag(name: str, *children: Any, **attributes: Any) -> Html:
    """`name` may carry classes, as in "div.card". Attributes that are None are left out."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None} | attributes
    spelled = {key.replace("_", "-"): f"{x:.1f}" if isinstance(x, float) else x for key, x in attributes.items()}
    pairs = "".join(f' {key}="{escape(str(value))}"' for key, value in spelled.items() if value is not None)
    return Html(f"<{name}{pairs}>{_joined(children)}</{name}>")


def _joined(item: Any) -> str:
    if isinstance(item, Iterable) and not isinstance(item, str):
        return "".join(map(_joined, item))
    return item if isinstance(item, Html) else "" if item is None else escape(str(item))
