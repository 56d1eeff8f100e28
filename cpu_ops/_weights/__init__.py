"""`PackedWeight`, and the formats that it can hold."""
