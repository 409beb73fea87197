"""msprobe's dump format, as typed calls and tensor specs."""
