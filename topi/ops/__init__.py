"""The built-in operators, a family to a file. Each is one tensor expression, for every target."""
