"""From calls to cases. Imports no framework."""
