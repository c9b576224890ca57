"""Grammars for structured output and tool calls."""
