"""Reasoning and tool calls: how models write them, holding a reply to that, and reading it."""
