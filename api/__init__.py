"""The HTTP service: routes, job store and pages. It is imported as `checker.service`, so its imports are relative."""
