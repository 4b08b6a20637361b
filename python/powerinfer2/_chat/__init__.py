"""Turns messages into a prompt's tokens, and finds the tokens that end a reply."""

from .format import ChatFormat
from .messages import Message, Opened

__all__ = ["ChatFormat", "Message", "Opened"]
