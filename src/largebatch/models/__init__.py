"""Networks, and the layers that make them independent of the placement."""
