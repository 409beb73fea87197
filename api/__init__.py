"""The HTTP service: routes, job store and pages."""
