"""The planner of whole models, which spends a limit on their answers. `compile` and both hosts use it."""
