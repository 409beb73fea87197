"""The bins of an `ErrorPicture`, apart from the code that needs torch to fill them."""

# Upper edges, as shares of an element's limit. One more bin holds what is larger, and the last what is not finite.
SHARE_EDGES = tuple(4.0**power for power in range(-2, 8))
