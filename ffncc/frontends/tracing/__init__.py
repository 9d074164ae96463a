"""Reads Python code by calling it on proxies for its inputs. `function.read_function` is the way in."""
