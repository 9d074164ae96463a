"""Utilities that every layer uses: errors, options, safe writes, and facts about the machine."""
