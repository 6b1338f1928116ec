"""The cases. Each function that is marked with `@case` in a module here is found and run."""
