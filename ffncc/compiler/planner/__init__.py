"""The planner, which chooses the GELU form, each matmul's number format and the guard for a tolerance."""

from ffncc.compiler.planner.search import Plan, plans

__all__ = ["Plan", "plans"]
