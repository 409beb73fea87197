"""Random APIs, which are judged by tests of their support, distribution and scale."""
