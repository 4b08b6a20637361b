"""Turns messages into a prompt's tokens, and finds the tokens that end a reply."""

from .format import ChatFormat
from .messages import MarkedText, Message
from .rendering import Rendering

__all__ = ["ChatFormat", "MarkedText", "Message", "Rendering"]
