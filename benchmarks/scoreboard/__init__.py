"""Times cpu-ops end to end beside its peers, and makes the tables and the picture of the docs from the results."""
