"""Turns messages into a prompt's tokens, and finds the tokens that end a reply."""

from .format import ChatFormat
from .messages import MarkedText, Message

__all__ = ["ChatFormat", "MarkedText", "Message"]
