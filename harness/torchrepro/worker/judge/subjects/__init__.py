"""The kinds of subject: a case's step, an operator, a function, and where two runs meet."""
