"""Training the indexers of a pattern's Full layers for all the layers that they serve."""
